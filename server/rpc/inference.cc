#include "server/rpc/inference.h"

#include <utility>

#include "base/status.h"
#include "server/rpc/inference_codec.h"
#include "server/rpc/inference_models.h"

namespace expertd {

template <typename Question>
absl::StatusOr<grpc::ByteBuffer> InferenceService::ReplyTo(const Question& question) const {
  if constexpr (requires { question.name(); }) {
    EXPERTD_RETURN_IF_ERROR(
        LayerOfModel(question.name(), question.version(), path_.model()).status());
  }
  return Encode(Answer(question), {});
}

class InferenceService::InferCall final
    : public UnaryCall<InferenceService, &Methods::RequestModelInfer> {
 public:
  using UnaryCall::UnaryCall;

 private:
  void OnArrived() override {
    RequestPath& path = service().path_;
    absl::StatusOr<DecodedInfer> infer = DecodeInfer(TakeMessage(), path.model());
    if (!infer.ok()) {
      path.CountUnreadable(infer.status());
      return Finish(infer.status());
    }
    caller_ = IdentifyCaller();
    form_ = std::move(infer->form);
    const auto respond = [this](const AdmittedCall& call, const Outcome& outcome) {
      if (!outcome.status.ok()) return Finish(outcome.status);
      Finish(EncodeInferReply(form_, call, outcome));
    };
    path.Run(&loop(), caller_, std::move(infer->call), cancelled(), Holding(respond));
  }

  RequestPath::Caller caller_;
  InferReplyForm form_;
};

void InferenceService::AcceptCalls(Dispatcher& dispatcher) {
  using namespace inference;  // NOLINT(google-build-using-namespace)
  dispatcher.Accept<Query<&Methods::RequestServerLive, ServerLiveRequest>>(*this);
  dispatcher.Accept<Query<&Methods::RequestServerReady, ServerReadyRequest>>(*this);
  dispatcher.Accept<Query<&Methods::RequestServerMetadata, ServerMetadataRequest>>(*this);
  dispatcher.Accept<Query<&Methods::RequestModelReady, ModelReadyRequest>>(*this);
  dispatcher.Accept<Query<&Methods::RequestModelMetadata, ModelMetadataRequest>>(*this);
  dispatcher.Accept<Query<&Methods::RequestModelConfig, ModelConfigRequest>>(*this);
  dispatcher.Accept<InferCall>(*this);
}

inference::ServerLiveResponse InferenceService::Answer(const inference::ServerLiveRequest&) const {
  inference::ServerLiveResponse response;
  response.set_live(health_.load().alive);
  return response;
}

inference::ServerReadyResponse InferenceService::Answer(
    const inference::ServerReadyRequest&) const {
  inference::ServerReadyResponse response;
  response.set_ready(health_.load().ready);
  return response;
}

inference::ServerMetadataResponse InferenceService::Answer(
    const inference::ServerMetadataRequest&) const {
  inference::ServerMetadataResponse response;
  response.set_name("expertd");
  response.set_version(EXPERTD_VERSION);
  return response;
}

inference::ModelReadyResponse InferenceService::Answer(const inference::ModelReadyRequest&) const {
  inference::ModelReadyResponse response;
  response.set_ready(health_.load().ready);
  return response;
}

inference::ModelMetadataResponse InferenceService::Answer(
    const inference::ModelMetadataRequest& request) const {
  return MetadataOfModel(request.name(), path_.model());
}

inference::ModelConfigResponse InferenceService::Answer(
    const inference::ModelConfigRequest& request) const {
  return ConfigOfModel(request.name(), path_.model());
}

}  // namespace expertd
