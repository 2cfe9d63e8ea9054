// Writes on a gRPC stream, which takes only one at a time.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>

#include "base/mutex.h"
#include "net/event_loop.h"

namespace expertd {

// Runs operations one after another. Thread-safe.
class OperationQueue {
 public:
  explicit OperationQueue(EventLoop& loop) : loop_(loop) {}

  // `start` begins the operation with the tag that it is given: at once, on this thread, if none is
  // in progress. `done` must keep the queue alive.
  void Add(std::function<void(void* tag)> start, EventLoop::Handler done, std::uint64_t key = 0);

  // Drops the operation with this key and calls its `done`, unless it has started.
  bool Withdraw(std::uint64_t key);

 private:
  struct Operation {
    std::function<void(void* tag)> start;
    EventLoop::Handler done;
    std::uint64_t key;
  };

  void Start(Operation operation);
  void StartNext();

  EventLoop& loop_;
  Mutex mutex_;
  bool busy_ ABSL_GUARDED_BY(mutex_) = false;
  std::deque<Operation> waiting_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd
