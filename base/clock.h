// The clock of every deadline and duration.
#pragma once

#include <chrono>

namespace expertd {

using Clock = std::chrono::steady_clock;

inline double Seconds(Clock::duration time) { return std::chrono::duration<double>(time).count(); }

// `time` after `start`. A time so long that the sum could overflow means never.
inline Clock::time_point After(Clock::time_point start, std::chrono::duration<double> time) {
  if (time > std::chrono::years(1)) return Clock::time_point::max();
  if (time.count() < 0) return start;
  return start + std::chrono::duration_cast<Clock::duration>(time);
}

}  // namespace expertd
