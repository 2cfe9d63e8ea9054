// A unit of work for the engine, and how it ended.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>

#include "absl/status/status.h"
#include "kernels/backend.h"

namespace expertd {

using Clock = std::chrono::steady_clock;

inline double Seconds(Clock::duration time) { return std::chrono::duration<double>(time).count(); }

// Already validated. What it points to must last until it is done.
struct Request {
  BatchKind kind;
  Segment whole;
  Clock::time_point deadline = Clock::time_point::max();
  const std::atomic<bool>* cancelled = nullptr;
};

struct Outcome {
  absl::Status status;
  Clock::duration queue_time = {};
  Clock::duration compute_time = {};
  int batch_tokens = 0;  // Of the largest batch that it took part in.
};

using Done = std::function<void(const Outcome&)>;

}  // namespace expertd
