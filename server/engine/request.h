// A unit of work for the engine, and how it ended.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "absl/status/status.h"
#include "base/clock.h"
#include "kernels/backend.h"

namespace expertd {

// Already validated. What it points to must last until it is done.
struct Request {
  BatchKind kind;
  Segment whole;
  Clock::time_point deadline = Clock::time_point::max();
  const std::atomic<bool>* cancelled = nullptr;
  // The tokens of the whole call, if the caller cut it up and this is one piece.
  std::int64_t call_tokens = 0;
};

struct Outcome {
  absl::Status status;
  Clock::duration queue_time = {};
  Clock::duration compute_time = {};
  int batch_tokens = 0;  // Of the largest batch that it took part in.
};

using Done = std::function<void(const Outcome&)>;

}  // namespace expertd
