// Keeps a log that nobody reads, or that floods, from stopping a server.
#pragma once

#include "absl/status/status.h"

namespace expertd {

// From here on a write to stderr never blocks, whichever library makes it. A thread passes the
// lines on. It leaves out those that come too often, or that the log's reader has no room for, and
// says how many. Call it once, with the signals blocked that its threads must not take.
absl::Status RelayStderr();

// Waits, for a second at most, until what was written has been passed on. exit() and abort() do so
// by themselves. It is safe in a signal handler.
void FlushStderr();

}  // namespace expertd
