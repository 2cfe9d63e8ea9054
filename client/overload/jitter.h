// Spreads out callers that would otherwise act together.
#pragma once

#include <chrono>
#include <random>

namespace expertd {

inline std::minstd_rand& JitterSource() {
  thread_local std::minstd_rand random(std::random_device{}());
  return random;
}

// `time`, less up to half.
inline std::chrono::duration<double> Jittered(std::chrono::duration<double> time) {
  return time * std::uniform_real_distribution(0.5, 1.0)(JitterSource());
}

}  // namespace expertd
