#include "net/operation_queue.h"

#include <utility>

namespace expertd {

void OperationQueue::Add(std::function<void(void* tag)> start, EventLoop::Handler done) {
  Operation operation = {std::move(start), std::move(done)};
  std::unique_lock lock(mutex_);
  if (std::exchange(busy_, true)) return waiting_.push_back(std::move(operation));
  lock.unlock();
  Start(std::move(operation));
}

void OperationQueue::Start(Operation operation) {
  operation.start(loop_.Tag([this, done = std::move(operation.done)](bool ok) {
    done(ok);
    StartNext();
  }));
}

void OperationQueue::StartNext() {
  std::unique_lock lock(mutex_);
  busy_ = !waiting_.empty();
  if (!busy_) return;
  Operation next = std::move(waiting_.front());
  waiting_.pop_front();
  lock.unlock();
  Start(std::move(next));
}

}  // namespace expertd
