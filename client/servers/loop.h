// The threads of all the clients in a process.
#pragma once

#include "net/event_loop.h"

namespace expertd {

// A large call's pieces travel on this many connections to a server, each kept busy by a thread.
inline constexpr int kStripes = 4;

// It starts at first use. It is never destroyed, since gRPC can hold a write to a silent server for
// long after the call has been given up.
EventLoop& ClientLoop();

}  // namespace expertd
