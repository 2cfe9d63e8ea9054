// The server's process from load to exit: its signals, and what it logs on the way.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "server/server.h"

namespace expertd {

// Sets up signals, the log and the allocator. Call it before any thread starts.
absl::Status PrepareProcess();

// Has LoadAndServe stop the server, as SIGTERM does.
void RequestStop();

// Loads `what`, serves until it is asked to stop, drains, and ends the process. It returns only if
// the load fails or is stopped.
absl::Status LoadAndServe(Server& server, const std::string& what);

}  // namespace expertd
