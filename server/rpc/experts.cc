#include "server/rpc/experts.h"

#include <atomic>
#include <map>
#include <optional>
#include <utility>

#include "base/mutex.h"
#include "base/status.h"
#include "net/grpc_status.h"
#include "net/operation_queue.h"
#include "server/rpc/experts_codec.h"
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
    caller_ = IdentifyCaller();
    const auto respond = [this, id = header.id()](const AdmittedCall& call,
                                                  const Outcome& outcome) {
      if (!outcome.status.ok()) return Finish(outcome.status);
      Finish(EncodeForwardReply(id, call, outcome));
    };
    path.Run(&loop(), caller_, DecodeForward(header, *payloads), cancelled(), Holding(respond));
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
    caller_ = IdentifyCaller();
    Advance();
  }

  void OnCancelled() override {
    const MutexLock lock(mutex_);
    cancelled_ = true;
    for (auto& request : unanswered_) request.second = true;
  }

  void Close() override { End(absl::UnavailableError("the server is draining")); }

  // The stream ends with `status` once its requests are answered.
  void End(const absl::Status& status) {
    {
      const MutexLock lock(mutex_);
      end_ = end_.value_or(status);
    }
    Advance();
  }

  void OnAnswered(Requests::iterator request) {
    {
      const MutexLock lock(mutex_);
      unanswered_.erase(request);
    }
    Advance();
  }

  // Reads the next message or finishes the stream, if it is time to.
  void Advance() {
    MutexLock lock(mutex_);
    if (end_.has_value()) {
      if (!unanswered_.empty() || std::exchange(finished_, true)) return;
      const grpc::Status status = ToGrpc(*end_);
      lock.Unlock();
      writes_.Add([this, status](void* tag) { stream_.Finish(status, tag); }, Hold());
    } else if (unanswered_.size() < kMostUnanswered && !std::exchange(reading_, true)) {
      lock.Unlock();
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
    if (header.cancel()) {
      Cancel(header.id());
    } else {
      Submit(header, *payloads);
    }
    {
      const MutexLock lock(mutex_);
      reading_ = false;
    }
    Advance();
  }

  void Cancel(std::uint64_t id) {
    const MutexLock lock(mutex_);
    for (auto [next, end] = unanswered_.equal_range(id); next != end; ++next) next->second = true;
  }

  void Submit(const v1::ForwardRequest& header, const Payloads& payloads) {
    MutexLock lock(mutex_);
    if (end_.has_value()) return;  // The stream's status answers it.
    const Requests::iterator request = unanswered_.emplace(header.id(), cancelled_);
    lock.Unlock();
    const auto respond = [this, request](const AdmittedCall& call, const Outcome& outcome) {
      writes_.Add([this, reply = EncodeForwardReply(request->first, call, outcome)](
                      void* tag) { stream_.Write(reply, tag); },
                  Holding([this, request](bool) { OnAnswered(request); }));
    };
    service_.path_.Run(&loop(), caller_, DecodeForward(header, payloads), request->second,
                       Holding(respond));
  }

  ExpertsService& service_;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> stream_{&context()};
  OperationQueue writes_{loop()};
  RequestPath::Caller caller_;
  grpc::ByteBuffer message_;

  Mutex mutex_;
  Requests unanswered_ ABSL_GUARDED_BY(mutex_);
  // It stays set until the message has been handled, so that order is kept.
  bool reading_ ABSL_GUARDED_BY(mutex_) = false;
  bool cancelled_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<absl::Status> end_ ABSL_GUARDED_BY(mutex_);
  bool finished_ ABSL_GUARDED_BY(mutex_) = false;
};

absl::StatusOr<grpc::ByteBuffer> ExpertsService::ReplyTo(
    const v1::DescribeRequest& /*request*/) const {
  EXPERTD_RETURN_IF_ERROR(path_.Availability());
  return Encode(DescriptionOf(path_.model()), {});
}

void ExpertsService::AcceptCalls(Dispatcher& dispatcher) {
  dispatcher
      .Accept<QueryCall<ExpertsService, &ExpertsService::RequestDescribe, v1::DescribeRequest>>(
          *this);
  dispatcher.Accept<ForwardCall>(*this);
  dispatcher.Accept<StreamCall>(*this);
}

}  // namespace expertd
