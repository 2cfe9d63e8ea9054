// Predicts a batch's time on the device from those of recent batches.
#pragma once

#include <cstdint>
#include <vector>

#include "base/clock.h"

namespace expertd {

// A batch's size is its slots: tokens times K. It errs on the low side for sizes that it has not
// seen lately, since a call that is refused teaches it nothing.
class BatchTimes {
 public:
  void Record(std::int64_t slots, Clock::duration time, Clock::time_point now);

  // Zero until a batch has been recorded.
  Clock::duration Predict(std::int64_t slots) const;

 private:
  // The averages of the batches within one power of two.
  struct Point {
    int octave = 0;
    double slots = 0;
    double seconds = 0;
    Clock::time_point updated;
  };

  std::vector<Point> points_;  // Ascending.
};

}  // namespace expertd
