// A unit of work for the engine, and how it ended.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>

#include "absl/status/status.h"
#include "base/clock.h"
#include "kernels/backend.h"

namespace expertd {

// Already validated. What it points to must last until it is done.
struct Request {
  std::int64_t tokens_of_call() const { return std::max<std::int64_t>(whole.tokens, call_tokens); }
  // Whether it is one of several pieces that can be told to belong together.
  bool is_named_piece() const { return call_id != 0 && call_tokens > whole.tokens; }

  BatchKind kind;
  Segment whole;
  Clock::time_point deadline = Clock::time_point::max();
  const std::atomic<bool>* cancelled = nullptr;
  // The tokens of the whole call, if the caller cut it up and this is one piece.
  std::int64_t call_tokens = 0;
  std::uint64_t call_id = 0;  // The same in all its pieces, if the caller gives one.
};

struct Outcome {
  absl::Status status;
  Clock::duration queue_time = {};
  Clock::duration compute_time = {};
  int batch_tokens = 0;  // Of the largest batch that it took part in.
};

using Done = std::function<void(const Outcome&)>;

}  // namespace expertd
