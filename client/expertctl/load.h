// The load generator.
#pragma once

#include <optional>
#include <ostream>
#include <vector>

#include "absl/status/statusor.h"
#include "base/clock.h"
#include "client/expertctl/load_report.h"
#include "expertd/client.h"

namespace expertd {

struct LoadPlan {
  int callers = 1;          // Each has a thread and a Client of its own.
  std::vector<int> tokens;  // Callers take these sizes in turn, and keep them.
  DType dtype = DType::kBF16;
  std::optional<int> layer;    // By default, the first one held.
  bool walk = false;           // Through all the layers in order, from a random one.
  Clock::duration pause = {};  // Between a reply and the next call.
  // Calls a second of all callers, at Poisson times whatever the replies do. With 0, each caller
  // waits for its reply.
  double rate = 0;
  bool check = false;  // Whether every row must keep the bits that it had before the load.
  Clock::duration warmup = {};
  Clock::duration duration = {};
  bool shared_buffers = false;  // Whether tensors lie in SharedBuffers.
};

// Writes a line a second to `progress`.
absl::StatusOr<LoadResult> RunLoad(const ClientOptions& connection, const LoadPlan& plan,
                                   std::ostream& progress);

}  // namespace expertd
