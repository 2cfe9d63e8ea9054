// Calls with one request and one reply. They take raw bytes, so that protobuf, whose messages can
// be many times the size of their encoding, parses only bounded headers.
#pragma once

#include <atomic>
#include <functional>
#include <string>

#include "base/pushback.h"
#include "net/grpc_status.h"
#include "proto/codec.h"
#include "server/rpc/dispatcher.h"

namespace expertd {

// `kAwait` is the member of `*service.methods()` that asks for the next call.
template <typename Service, auto kAwait>
class UnaryCall : public ServerCall {
 public:
  UnaryCall(Dispatcher& dispatcher, Service& service) : ServerCall(dispatcher), service_(service) {}

 protected:
  Service& service() const { return service_; }
  const std::atomic<bool>& cancelled() const { return cancelled_; }

  grpc::ByteBuffer TakeMessage() {
    grpc::ByteBuffer message;
    message.Swap(&message_);
    return message;
  }

  void Finish(const absl::StatusOr<grpc::ByteBuffer>& reply) {
    void* const tag = loop().Tag(Hold());
    if (const auto delay = PushbackOf(reply.status())) {
      context().AddTrailingMetadata(kPushbackKey, std::to_string(delay->count()));
    }
    if (!reply.ok()) return responder_.FinishWithError(ToGrpc(reply.status()), tag);
    responder_.Finish(*reply, grpc::Status::OK, tag);
  }

 private:
  void Await(grpc::ServerCompletionQueue* queue, void* tag) override {
    std::invoke(kAwait, service_.methods(), &context(), &message_, &responder_, queue, queue, tag);
  }

  void OnCancelled() override { cancelled_ = true; }

  Service& service_;
  grpc::ByteBuffer message_;
  grpc::ServerAsyncResponseWriter<grpc::ByteBuffer> responder_{&context()};
  std::atomic<bool> cancelled_ = false;
};

// One that `service.ReplyTo(question)` answers at once.
template <typename Service, auto kAwait, typename Question>
class QueryCall final : public UnaryCall<Service, kAwait> {
 public:
  using UnaryCall<Service, kAwait>::UnaryCall;

 private:
  void OnArrived() override {
    Question question;
    const absl::Status parsed = Payloads::Decode(this->TakeMessage(), question).status();
    this->Finish(parsed.ok() ? this->service().ReplyTo(question) : parsed);
  }
};

}  // namespace expertd
