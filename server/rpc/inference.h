// The service inference.GRPCInferenceService: the Open Inference Protocol on the request path.
#pragma once

#include <atomic>

#include "inference/inference.grpc.pb.h"
#include "server/rpc/dispatcher.h"
#include "server/rpc/health.h"
#include "server/rpc/request_path.h"

namespace expertd {

// Every method is asynchronous and takes raw bytes, so that protobuf parses only bounded headers.
// Thread-safe.
class InferenceService final {
 public:
  // `path` must outlive the service.
  explicit InferenceService(RequestPath& path) : path_(path) {}

  grpc::Service* methods() { return &methods_; }

  void AcceptCalls(Dispatcher& dispatcher);

  void SetHealth(Health health) { health_ = health; }

 private:
  using Rpcs = inference::GRPCInferenceService;
  using Methods = Rpcs::WithRawMethod_ServerLive<
      Rpcs::WithRawMethod_ServerReady<Rpcs::WithRawMethod_ServerMetadata<
          Rpcs::WithRawMethod_ModelReady<Rpcs::WithRawMethod_ModelMetadata<
              Rpcs::WithRawMethod_ModelConfig<Rpcs::WithRawMethod_ModelInfer<Rpcs::Service>>>>>>>;

  template <auto kAwait>
  class UnaryCall;
  template <auto kAwait, typename Question>
  class QueryCall;
  class InferCall;

  // One that names a model is asked only about those held.
  inference::ServerLiveResponse Answer(const inference::ServerLiveRequest&) const;
  inference::ServerReadyResponse Answer(const inference::ServerReadyRequest&) const;
  inference::ServerMetadataResponse Answer(const inference::ServerMetadataRequest&) const;
  inference::ModelReadyResponse Answer(const inference::ModelReadyRequest&) const;
  inference::ModelMetadataResponse Answer(const inference::ModelMetadataRequest& request) const;
  inference::ModelConfigResponse Answer(const inference::ModelConfigRequest& request) const;

  RequestPath& path_;
  Methods methods_;
  std::atomic<Health> health_ = Health();
};

}  // namespace expertd
