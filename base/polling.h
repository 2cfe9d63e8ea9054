// Waking a thread takes about as long as a small kernel, so after activity threads poll for a
// while.
#pragma once

#include <chrono>

#include "base/host_limits.h"

namespace expertd {

// Longer than a caller's own work between two layers.
inline constexpr auto kPollingTime = std::chrono::milliseconds(2);

// On fewer cores, polling would take them from the work that it waits for.
inline bool HasCoresToPoll() { return AvailableCores() >= 4; }

}  // namespace expertd
