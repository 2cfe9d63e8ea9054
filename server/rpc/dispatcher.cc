#include "server/rpc/dispatcher.h"

namespace expertd {

ServerCall::~ServerCall() { dispatcher_.Remove(this); }

EventLoop& ServerCall::loop() const { return dispatcher_.loop_; }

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
  std::unique_lock lock(mutex_);
  open_.emplace(call.get(), call);
  if (!closing_) return;
  lock.unlock();
  call->Close();
}

void Dispatcher::Remove(ServerCall* call) {
  const std::lock_guard lock(mutex_);
  open_.erase(call);
  if (open_.empty()) none_open_.notify_all();
}

void Dispatcher::CloseCalls(Clock::duration timeout) {
  std::unique_lock lock(mutex_);
  closing_ = true;
  const auto open = open_;
  lock.unlock();
  for (const auto& entry : open) {
    if (const auto call = entry.second.lock()) call->Close();
  }
  lock.lock();
  none_open_.wait_for(lock, timeout, [&] { return open_.empty(); });
}

}  // namespace expertd
