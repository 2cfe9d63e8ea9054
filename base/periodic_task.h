// A thread that calls a function at intervals.
#pragma once

#include <condition_variable>
#include <functional>
#include <thread>
#include <utility>

#include "base/clock.h"
#include "base/mutex.h"

namespace expertd {

// Destroying it waits only for a call that is under way.
class PeriodicTask {
 public:
  PeriodicTask(Clock::duration interval, std::function<void()> task)
      : thread_([this, interval, task = std::move(task)] {
          while (Pause(interval)) task();
        }) {}

  ~PeriodicTask() {
    const MutexLock lock(mutex_);
    stopped_ = true;
    stopping_.notify_one();
  }

  PeriodicTask(const PeriodicTask&) = delete;
  PeriodicTask& operator=(const PeriodicTask&) = delete;

 private:
  // False once it is time to stop.
  bool Pause(Clock::duration time) {
    const Clock::time_point end = Clock::now() + time;
    MutexLock lock(mutex_);
    while (!stopped_ && Clock::now() < end) lock.WaitUntil(stopping_, end);
    return !stopped_;
  }

  Mutex mutex_;
  std::condition_variable stopping_;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread thread_;
};

}  // namespace expertd
