#include "server/rpc/service.h"

#include <atomic>
#include <utility>

#include "base/status.h"
#include "server/rpc/forward.h"

namespace expertd {
namespace {

// Calls that each queue stands ready to accept. More than that wait inside gRPC.
constexpr int kCallsAwaited = 16;

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

Clock::time_point DeadlineOf(const grpc::ServerContext& context) {
  const auto left = context.deadline() - std::chrono::system_clock::now();
  const bool endless = left > std::chrono::years(1);  // Adding it could overflow.
  return endless ? Clock::time_point::max() : Clock::now() + left;
}

}  // namespace

// One call to Forward. It deletes itself once gRPC has returned all its tags, which arrive on its
// queue's thread. Only Finish may run on another.
class ExpertsService::Call {
 public:
  struct Tag {
    Call* call;
    void (Call::*handler)(bool ok);
  };

  Call(ExpertsService& service, grpc::ServerCompletionQueue& queue)
      : service_(service), queue_(queue) {
    context_.AsyncNotifyWhenDone(&closed_);
    service_.RequestForward(&context_, &message_, &responder_, &queue_, &queue_, &arrived_);
  }

 private:
  void OnArrived(bool ok) {
    if (!ok) {  // The server is shutting down. A call that never began gets no other tag.
      delete this;
      return;
    }
    arrival_ = Clock::now();
    service_.CountCall(1);
    new Call(service_, queue_);
    if (const absl::Status status = Submit(); !status.ok()) Finish({.status = status});
  }

  absl::Status Submit() {
    EXPERTD_RETURN_IF_ERROR(service_.engine_.Availability());
    EXPERTD_ASSIGN_OR_RETURN(forward_, DecodeForward(message_, service_.model_, service_.pool_));
    forward_.request.deadline = DeadlineOf(context_);
    forward_.request.cancelled = &cancelled_;
    service_.engine_.Submit(forward_.request, [this](const Outcome& outcome) { Finish(outcome); });
    message_.Clear();
    return absl::OkStatus();
  }

  void Finish(const Outcome& outcome) {
    service_.metrics_.RecordCall(outcome, Clock::now() - arrival_);
    if (outcome.status.ok()) {
      responder_.Finish(EncodeReply(forward_, outcome), grpc::Status::OK, &sent_);
    } else {
      responder_.FinishWithError(ToGrpc(outcome.status), &sent_);
    }
  }

  void OnClosed(bool ok) {
    cancelled_ = context_.IsCancelled();
    Release(ok);
  }

  void Release(bool /*ok*/) {
    if (--tags_due_ > 0) return;
    service_.CountCall(-1);
    delete this;
  }

  ExpertsService& service_;
  grpc::ServerCompletionQueue& queue_;
  grpc::ServerContext context_;
  grpc::ByteBuffer message_;
  grpc::ServerAsyncResponseWriter<grpc::ByteBuffer> responder_{&context_};
  Tag arrived_ = {this, &Call::OnArrived};
  Tag closed_ = {this, &Call::OnClosed};
  Tag sent_ = {this, &Call::Release};
  int tags_due_ = 2;
  Clock::time_point arrival_;
  std::atomic<bool> cancelled_ = false;
  DecodedForward forward_;
};

ExpertsService::ExpertsService(v1::DescribeResponse model, Engine& engine, BufferPool& pool,
                               Metrics& metrics)
    : model_(std::move(model)), engine_(engine), pool_(pool), metrics_(metrics) {}

grpc::Status ExpertsService::Describe(grpc::ServerContext* /*context*/,
                                      const v1::DescribeRequest* /*request*/,
                                      v1::DescribeResponse* response) {
  *response = model_;
  return ToGrpc(engine_.Availability());
}

void ExpertsService::AwaitCalls(grpc::ServerCompletionQueue& queue) {
  for (int i = 0; i < kCallsAwaited; ++i) new Call(*this, queue);
}

void ExpertsService::Serve(grpc::ServerCompletionQueue& queue) {
  void* next = nullptr;
  for (bool ok = false; queue.Next(&next, &ok);) {
    const Call::Tag tag = *static_cast<Call::Tag*>(next);
    (tag.call->*tag.handler)(ok);
  }
}

void ExpertsService::CountCall(int change) {
  const std::lock_guard lock(mutex_);
  open_calls_ += change;
  if (open_calls_ == 0) idle_.notify_all();
}

void ExpertsService::AwaitIdle(Clock::duration timeout) {
  std::unique_lock lock(mutex_);
  idle_.wait_for(lock, timeout, [&] { return open_calls_ == 0; });
}

}  // namespace expertd
