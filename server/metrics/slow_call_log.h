// Logs slow calls: each as a whole, however many pieces it came in.
#pragma once

#include <cstdint>

#include "base/mutex.h"
#include "server/engine/recent_calls.h"
#include "server/metrics/call_report.h"

namespace expertd {

// Thread-safe.
class SlowCallLog {
 public:
  explicit SlowCallLog(Clock::duration threshold) : threshold_(threshold) {}

  // Takes every request as it ends.
  void Record(const CallReport& report);

 private:
  // A call in pieces, so far.
  struct Progress {
    Clock::time_point arrival = Clock::time_point::max();
    std::int64_t tokens_answered = 0;
    bool logged = false;
  };

  void Log(const CallReport& last, Clock::duration latency);

  const Clock::duration threshold_;
  Mutex mutex_;
  RecentCalls<Progress> calls_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point next_line_ ABSL_GUARDED_BY(mutex_);
  int unlogged_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace expertd
