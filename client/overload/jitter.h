// Spreads out callers that would otherwise act together.
#pragma once

#include <chrono>
#include <random>

namespace expertd {

// `time`, less up to half.
inline std::chrono::duration<double> Jittered(std::chrono::duration<double> time) {
  thread_local std::minstd_rand random(std::random_device{}());
  return time * std::uniform_real_distribution(0.5, 1.0)(random);
}

}  // namespace expertd
