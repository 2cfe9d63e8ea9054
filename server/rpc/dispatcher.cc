#include "server/rpc/dispatcher.h"

namespace expertd {

ServerCall::~ServerCall() { dispatcher_.Remove(this); }

EventLoop& ServerCall::loop() const { return dispatcher_.loop_; }

RequestPath::Caller ServerCall::IdentifyCaller() {
  const auto hang_up = [weak = weak_from_this()] {
    if (const auto call = weak.lock()) call->context_.TryCancel();
  };
  return {.peer = context_.peer(),
          .deadline = After(Clock::now(), context_.deadline() - std::chrono::system_clock::now()),
          .hang_up = std::make_shared<std::function<void()>>(hang_up)};
}

Dispatcher::Dispatcher(grpc::ServerCompletionQueue& queue, int threads, EventLoop::Manner manner)
    : queue_(queue), loop_(queue, threads, manner) {}

void Dispatcher::Await(const Factory& factory) {
  const std::shared_ptr<ServerCall> call = factory();
  void* const ended = loop_.Tag([call](bool) {
    if (call->context_.IsCancelled()) call->OnCancelled();
  });
  call->context_.AsyncNotifyWhenDone(ended);
  call->Await(&queue_, loop_.Tag([this, factory, call, ended](bool ok) {
    // The server is shutting down, and a call that never began does not end.
    if (!ok) return loop_.Forget(ended);
    call->OnArrived();
    Open(call);
    Await(factory);
  }));
}

void Dispatcher::Open(const std::shared_ptr<ServerCall>& call) {
  MutexLock lock(mutex_);
  open_.emplace(call.get(), call);
  if (!closing_) return;
  lock.Unlock();
  call->Close();
}

void Dispatcher::Remove(ServerCall* call) {
  const MutexLock lock(mutex_);
  open_.erase(call);
  if (open_.empty()) none_open_.notify_all();
}

void Dispatcher::CloseCalls(Clock::duration timeout) {
  MutexLock lock(mutex_);
  closing_ = true;
  const auto open = open_;
  lock.Unlock();
  for (const auto& entry : open) {
    if (const auto call = entry.second.lock()) call->Close();
  }
  lock.Lock();
  const Clock::time_point end = Clock::now() + timeout;
  while (!open_.empty() && Clock::now() < end) lock.WaitUntil(none_open_, end);
}

}  // namespace expertd
