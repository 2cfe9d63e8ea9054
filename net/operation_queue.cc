#include "net/operation_queue.h"

#include <algorithm>
#include <utility>

namespace expertd {

void OperationQueue::Add(std::function<void(void* tag)> start, EventLoop::Handler done,
                         std::uint64_t key) {
  Operation operation = {std::move(start), std::move(done), key};
  MutexLock lock(mutex_);
  if (std::exchange(busy_, true)) return waiting_.push_back(std::move(operation));
  lock.Unlock();
  Start(std::move(operation));
}

bool OperationQueue::Withdraw(std::uint64_t key) {
  MutexLock lock(mutex_);
  const auto found = std::ranges::find(waiting_, key, &Operation::key);
  if (found == waiting_.end()) return false;
  const Operation operation = std::move(*found);
  waiting_.erase(found);
  lock.Unlock();
  operation.done(false);
  return true;
}

void OperationQueue::Start(Operation operation) {
  operation.start(loop_.Tag([this, done = std::move(operation.done)](bool ok) {
    done(ok);
    StartNext();
  }));
}

void OperationQueue::StartNext() {
  MutexLock lock(mutex_);
  busy_ = !waiting_.empty();
  if (!busy_) return;
  Operation next = std::move(waiting_.front());
  waiting_.pop_front();
  lock.Unlock();
  Start(std::move(next));
}

}  // namespace expertd
