#include "server/rpc/service.h"

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "base/status.h"
#include "net/grpc_status.h"
#include "net/operation_queue.h"
#include "server/rpc/unary_call.h"

namespace expertd {

class ExpertsService::ForwardCall final
    : public UnaryCall<ExpertsService, &ExpertsService::RequestForward> {
 public:
  using UnaryCall::UnaryCall;

 private:
  void OnArrived() override {
    RequestPath& path = service().path_;
    v1::ForwardRequest header;
    const absl::StatusOr<Payloads> payloads = Payloads::Decode(TakeMessage(), header);
    if (!payloads.ok()) {
      path.CountUnreadable(payloads.status());
      return Finish(payloads.status());
    }
    caller_ = RequestPath::Caller::Of(context());
    const auto respond = [this, id = header.id()](const DecodedForward& forward,
                                                  const Outcome& outcome) {
      if (!outcome.status.ok()) return Finish(outcome.status);
      Finish(EncodeReply(id, forward, outcome));
    };
    path.Run(loop(), caller_, header, *payloads, cancelled(), Holding(respond));
  }

  RequestPath::Caller caller_;
};

class ExpertsService::StreamCall final : public ServerCall {
 public:
  StreamCall(Dispatcher& dispatcher, ExpertsService& service)
      : ServerCall(dispatcher), service_(service) {}

 private:
  // With so many replies unsent it reads no more, which bounds what a caller that never reads
  // costs.
  static constexpr std::size_t kMostUnanswered = 1024;

  // By id, whether each request is cancelled.
  using Requests = std::multimap<std::uint64_t, std::atomic<bool>>;

  void Await(grpc::ServerCompletionQueue* queue, void* tag) override {
    service_.RequestForwardStream(&context(), &stream_, queue, queue, tag);
  }

  void OnArrived() override {
    caller_ = RequestPath::Caller::Of(context());
    Advance([] {});
  }

  void OnCancelled() override {
    const std::lock_guard lock(mutex_);
    cancelled_ = true;
    for (auto& request : unanswered_) request.second = true;
  }

  void Close() override { End(absl::UnavailableError("the server is draining")); }

  // The stream ends with `status` once its requests are answered.
  void End(const absl::Status& status) {
    Advance([&] { end_ = end_.value_or(status); });
  }

  // Makes a change under the lock, and then reads or finishes if it is time to.
  template <typename Change>
  void Advance(const Change& change) {
    std::unique_lock lock(mutex_);
    change();
    if (end_.has_value()) {
      if (!unanswered_.empty() || std::exchange(finished_, true)) return;
      const grpc::Status status = ToGrpc(*end_);
      lock.unlock();
      writes_.Add([this, status](void* tag) { stream_.Finish(status, tag); }, Hold());
    } else if (unanswered_.size() < kMostUnanswered && !std::exchange(reading_, true)) {
      lock.unlock();
      stream_.Read(&message_, loop().Tag(Holding([this](bool ok) { OnRead(ok); })));
    }
  }

  void OnRead(bool ok) {
    if (!ok) return End(absl::OkStatus());
    v1::ForwardRequest header;
    const absl::StatusOr<Payloads> payloads = Payloads::Decode(message_, header);
    message_.Clear();
    if (!payloads.ok()) {
      service_.path_.CountUnreadable(payloads.status());
      return End(payloads.status());
    }
    header.cancel() ? Cancel(header.id()) : Submit(header, *payloads);
    Advance([&] { reading_ = false; });
  }

  void Cancel(std::uint64_t id) {
    const std::lock_guard lock(mutex_);
    for (auto [next, end] = unanswered_.equal_range(id); next != end; ++next) next->second = true;
  }

  void Submit(const v1::ForwardRequest& header, const Payloads& payloads) {
    std::unique_lock lock(mutex_);
    if (end_.has_value()) return;  // The stream's status answers it.
    const Requests::iterator request = unanswered_.emplace(header.id(), cancelled_);
    lock.unlock();
    const auto respond = [this, request](const DecodedForward& forward, const Outcome& outcome) {
      writes_.Add([this, reply = EncodeReply(request->first, forward, outcome)](
                      void* tag) { stream_.Write(reply, tag); },
                  Holding([this, request](bool) { Advance([&] { unanswered_.erase(request); }); }));
    };
    service_.path_.Run(loop(), caller_, header, payloads, request->second, Holding(respond));
  }

  ExpertsService& service_;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> stream_{&context()};
  OperationQueue writes_{loop()};
  RequestPath::Caller caller_;
  grpc::ByteBuffer message_;

  std::mutex mutex_;
  Requests unanswered_;
  bool reading_ = false;  // Until the message has been handled, so that order is kept.
  bool cancelled_ = false;
  std::optional<absl::Status> end_;
  bool finished_ = false;
};

absl::StatusOr<grpc::ByteBuffer> ExpertsService::ReplyTo(
    const v1::DescribeRequest& /*request*/) const {
  EXPERTD_ASSIGN_OR_RETURN(const v1::DescribeResponse description, path_.Describe());
  return Encode(description, {});
}

void ExpertsService::AcceptCalls(Dispatcher& dispatcher) {
  dispatcher
      .Accept<QueryCall<ExpertsService, &ExpertsService::RequestDescribe, v1::DescribeRequest>>(
          *this);
  dispatcher.Accept<ForwardCall>(*this);
  dispatcher.Accept<StreamCall>(*this);
}

}  // namespace expertd
