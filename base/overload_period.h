// For a while after a call has run out of time, a queue sheds calls sooner than it must.
#pragma once

#include <algorithm>

#include "base/clock.h"

namespace expertd {

// The calls that are shed sooner do not prolong it. If they did, one mishap could leave a load that
// the queue can bear being shed for good.
class OverloadPeriod {
 public:
  bool Includes(Clock::time_point now) const { return now < end_; }

  // `timeout` is that of the call that ran out of time.
  void Prolong(Clock::duration timeout, Clock::time_point now) {
    end_ = std::max(end_, now + kTimeouts * std::min(timeout, kLongest / kTimeouts));
  }

 private:
  static constexpr int kTimeouts = 4;
  static constexpr Clock::duration kLongest = std::chrono::seconds(5);

  Clock::time_point end_ = Clock::time_point::min();
};

}  // namespace expertd
