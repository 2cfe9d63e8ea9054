// std::mutex, with the annotations by which Clang checks that data is used only under its lock.
//
// absl::Mutex has them too, but Debian builds it with deadlock detection, which is slow in any
// program that does not turn it off, and ThreadSanitizer cannot follow it.
#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "absl/base/thread_annotations.h"
#include "base/clock.h"

namespace expertd {

class ABSL_LOCKABLE Mutex {
 public:
  // For code that runs under the lock, where the analysis cannot see that it does.
  void AssertHeld() const ABSL_ASSERT_EXCLUSIVE_LOCK() {}

 private:
  friend class MutexLock;

  std::mutex mutex_;
};

// Holds a Mutex until its own end, unless it is told to let go.
class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : lock_(mutex.mutex_) {}
  ~MutexLock() ABSL_UNLOCK_FUNCTION() = default;

  void Unlock() ABSL_UNLOCK_FUNCTION() { lock_.unlock(); }
  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { lock_.lock(); }

  // Both let go while they wait, and may return for no reason.
  void Wait(std::condition_variable& condition) { condition.wait(lock_); }
  // False once `time` has come.
  bool WaitUntil(std::condition_variable& condition, Clock::time_point time) {
    // Some builds of libstdc++ convert to the system's clock, in which a distant time overflows.
    condition.wait_until(lock_, std::min(time, Clock::now() + std::chrono::hours(1)));
    return Clock::now() < time;
  }

 private:
  std::unique_lock<std::mutex> lock_;
};

}  // namespace expertd
