// The service inference.GRPCInferenceService: the Open Inference Protocol on the request path.
#pragma once

#include <atomic>

#include "inference/inference.grpc.pb.h"
#include "server/rpc/health.h"
#include "server/rpc/request_path.h"
#include "server/rpc/unary_call.h"

namespace expertd {

// Thread-safe.
class InferenceService final {
 public:
  using Rpcs = inference::GRPCInferenceService;
  using Methods = Rpcs::WithRawMethod_ServerLive<
      Rpcs::WithRawMethod_ServerReady<Rpcs::WithRawMethod_ServerMetadata<
          Rpcs::WithRawMethod_ModelReady<Rpcs::WithRawMethod_ModelMetadata<
              Rpcs::WithRawMethod_ModelConfig<Rpcs::WithRawMethod_ModelInfer<Rpcs::Service>>>>>>>;

  // `path` must outlive the service.
  explicit InferenceService(RequestPath& path) : path_(path) {}

  Methods* methods() { return &methods_; }

  void AcceptCalls(Dispatcher& dispatcher);

  template <typename Question>
  absl::StatusOr<grpc::ByteBuffer> ReplyTo(const Question& question) const;

  void SetHealth(Health health) { health_ = health; }

 private:
  template <auto kAwait, typename Question>
  using Query = QueryCall<InferenceService, kAwait, Question>;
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
