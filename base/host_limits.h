// What this process may use of the machine, within the limits of its container or systemd unit.
#pragma once

#include <cstdint>

namespace expertd {

int AvailableCores();

std::int64_t AvailableMemoryBytes();

// The most files and sockets that may be open at once.
std::int64_t DescriptorLimit();

// Raises that as far as an unprivileged process can.
void RaiseDescriptorLimit();

}  // namespace expertd
