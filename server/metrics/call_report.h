// How a request ended, for the metrics and the log.
#pragma once

#include <string_view>

#include "server/engine/engine.h"

namespace expertd {

struct CallReport {
  const Request& request;  // Empty if it was refused before it was decoded.
  const Outcome& outcome;
  Clock::duration latency = {};  // From its arrival until its reply is handed to gRPC.
  std::string_view peer;
  Engine::State engine = Engine::State::kServing;
  bool by_shared_memory = false;
};

}  // namespace expertd
