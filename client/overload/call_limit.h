// How many calls may be in flight. It sees only how calls end, so it works wherever the bottleneck
// is: on the device, in transport or in the client. It has no thread, lock or clock.
#pragma once

#include <cstdint>
#include <limits>

#include "base/clock.h"

namespace expertd {

// There is no limit until one runs out of time or is refused. Then
// it shrinks and grows as TCP's window does. Below one call, it is a pause between calls.
class CallLimit {
 public:
  struct Flight {
    Clock::time_point start;
    Clock::time_point deadline;
    int calls = 0;  // In flight at its start, itself included.
  };
  enum class End : std::uint8_t { kAnswered, kRefused, kExpired, kOther };

  bool HasRoom(Clock::time_point now) const { return calls_ < limit_ && now >= paused_until_; }
  Clock::time_point paused_until() const { return paused_until_; }
  // From start to answer, on recent average.
  Clock::duration flight_time() const { return flight_time_; }

  Flight Start(Clock::time_point now, Clock::time_point deadline);
  void Finish(const Flight& flight, End end, Clock::time_point now);

 private:
  void Grow(const Flight& flight, Clock::time_point now);
  void Shrink(const Flight& flight, double factor, Clock::time_point now);

  int calls_ = 0;
  double limit_ = std::numeric_limits<double>::infinity();
  Clock::duration flight_time_ = {};
  Clock::duration least_time_ = Clock::duration::max();
  Clock::time_point least_time_seen_;
  Clock::time_point last_shrunk_ = Clock::time_point::min();
  Clock::time_point last_refused_ = Clock::time_point::min();
  Clock::time_point paused_until_ = Clock::time_point::min();
};

}  // namespace expertd
