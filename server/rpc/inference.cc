#include "server/rpc/inference.h"

#include <utility>

#include "base/status.h"
#include "net/grpc_status.h"
#include "server/rpc/inference_codec.h"
#include "server/rpc/inference_models.h"

namespace expertd {

// `kAwait` is the member of Methods that asks for the next call.
template <auto kAwait>
class InferenceService::UnaryCall : public ServerCall {
 public:
  UnaryCall(Dispatcher& dispatcher, InferenceService& service)
      : ServerCall(dispatcher), service_(service) {}

 protected:
  InferenceService& service() const { return service_; }

  grpc::ByteBuffer TakeMessage() {
    grpc::ByteBuffer message;
    message.Swap(&message_);
    return message;
  }

  void Finish(const absl::StatusOr<grpc::ByteBuffer>& reply) {
    void* const tag = loop().Tag(Hold());
    if (!reply.ok()) return responder_.FinishWithError(ToGrpc(reply.status()), tag);
    responder_.Finish(*reply, grpc::Status::OK, tag);
  }

 private:
  void Await(grpc::ServerCompletionQueue* queue, void* tag) override {
    (service_.methods_.*kAwait)(&context(), &message_, &responder_, queue, queue, tag);
  }

  InferenceService& service_;
  grpc::ByteBuffer message_;
  grpc::ServerAsyncResponseWriter<grpc::ByteBuffer> responder_{&context()};
};

template <auto kAwait, typename Question>
class InferenceService::QueryCall final : public UnaryCall<kAwait> {
 public:
  using UnaryCall<kAwait>::UnaryCall;

 private:
  void OnArrived() override { this->Finish(Reply()); }

  absl::StatusOr<grpc::ByteBuffer> Reply() {
    Question question;
    EXPERTD_RETURN_IF_ERROR(Payloads::Decode(this->TakeMessage(), question).status());
    if constexpr (requires { question.name(); }) {
      const v1::DescribeResponse& held = this->service().path_.model();
      EXPERTD_RETURN_IF_ERROR(LayerOfModel(question.name(), question.version(), held).status());
    }
    return Encode(this->service().Answer(question), {});
  }
};

class InferenceService::InferCall final : public UnaryCall<&Methods::RequestModelInfer> {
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
    caller_ = RequestPath::Caller::Of(context());
    form_ = std::move(infer->form);
    const auto respond = [this](const DecodedForward& forward, const Outcome& outcome) {
      if (!outcome.status.ok()) return Finish(outcome.status);
      Finish(EncodeInferReply(form_, forward, outcome));
    };
    path.Run(loop(), caller_, infer->header, infer->payloads, cancelled_, Holding(respond));
  }

  void OnCancelled() override { cancelled_ = true; }

  RequestPath::Caller caller_;
  InferReplyForm form_;
  std::atomic<bool> cancelled_ = false;
};

void InferenceService::AcceptCalls(Dispatcher& dispatcher) {
  using namespace inference;  // NOLINT(google-build-using-namespace)
  dispatcher.Accept<QueryCall<&Methods::RequestServerLive, ServerLiveRequest>>(*this);
  dispatcher.Accept<QueryCall<&Methods::RequestServerReady, ServerReadyRequest>>(*this);
  dispatcher.Accept<QueryCall<&Methods::RequestServerMetadata, ServerMetadataRequest>>(*this);
  dispatcher.Accept<QueryCall<&Methods::RequestModelReady, ModelReadyRequest>>(*this);
  dispatcher.Accept<QueryCall<&Methods::RequestModelMetadata, ModelMetadataRequest>>(*this);
  dispatcher.Accept<QueryCall<&Methods::RequestModelConfig, ModelConfigRequest>>(*this);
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
  response.set_version(path_.model().version());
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
