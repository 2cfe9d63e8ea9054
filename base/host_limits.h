// What this process uses and may use of the machine, within its container's limits.
#pragma once

#include <cstdint>

namespace expertd {

int AvailableCores();

std::int64_t AvailableMemoryBytes();

}  // namespace expertd
