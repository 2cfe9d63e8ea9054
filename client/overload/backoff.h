// How long a request waits before it is sent again.
#pragma once

#include <algorithm>
#include <chrono>

#include "base/mutex.h"
#include "client/overload/jitter.h"

namespace expertd {

inline constexpr auto kLongestBackoff = std::chrono::milliseconds(64);

// From 1 ms, doubling with each earlier failure up to the longest.
inline Clock::duration Backoff(int failures, std::chrono::milliseconds longest = kLongestBackoff) {
  const std::chrono::milliseconds doubled(1 << std::min(failures, 20));
  return std::chrono::round<Clock::duration>(Jittered(std::min(doubled, longest)));
}

// Bounds the load that retries add to a busy server: one for every ten answers, and a few more. A
// retry beyond the budget is not forbidden, since its call may have much time, but waits far
// longer. Thread-safe.
class RetryBudget {
 public:
  void RecordAnswer() {
    const MutexLock lock(mutex_);
    answers_ = std::min(answers_ + 1, kMostRetries * kAnswersPerRetry);
  }

  // Spends a retry, if one is left.
  Clock::duration BackoffAfter(int earlier_refusals) {
    const MutexLock lock(mutex_);
    if (answers_ < kAnswersPerRetry) return Backoff(earlier_refusals + kPenalty, kLongestWait);
    answers_ -= kAnswersPerRetry;
    return Backoff(earlier_refusals);
  }

 private:
  static constexpr int kAnswersPerRetry = 10;
  static constexpr int kMostRetries = 10;
  static constexpr int kPenalty = 6;  // In doublings.
  static constexpr auto kLongestWait = std::chrono::milliseconds(256);

  Mutex mutex_;
  int answers_ ABSL_GUARDED_BY(mutex_) = kMostRetries * kAnswersPerRetry;  // Not yet spent.
};

}  // namespace expertd
