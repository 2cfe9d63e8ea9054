// Waking a thread takes about as long as a small kernel, so after activity threads poll for a
// while.
#pragma once

#include <chrono>
#include <cstdlib>
#include <string_view>

#include "base/host_limits.h"

namespace expertd {

// Longer than a caller's own work between two layers.
inline constexpr auto kPollingTime = std::chrono::milliseconds(2);

// EXPERTD_POLL=0 or 1 decides. Otherwise, only with cores to spare: polling would take them from
// the work that it waits for.
inline bool ShouldPoll(bool cores_compute) {
  if (const char* choice = std::getenv("EXPERTD_POLL")) return std::string_view(choice) != "0";
  return !cores_compute && AvailableCores() >= 4;
}

}  // namespace expertd
