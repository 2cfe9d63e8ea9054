// A refusal from a server that is well but busy says when to come back.
#pragma once

#include <chrono>
#include <optional>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace expertd {

// gRPC's name for it in a call's trailers. It names the status's payload too.
inline constexpr char kPushbackKey[] = "grpc-retry-pushback-ms";

inline absl::Status WithPushback(absl::Status status, std::chrono::milliseconds delay) {
  status.SetPayload(kPushbackKey, absl::Cord(absl::AlphaNum(delay.count()).Piece()));
  return status;
}

inline std::optional<std::chrono::milliseconds> PushbackOf(const absl::Status& status) {
  const auto payload = status.GetPayload(kPushbackKey);
  int milliseconds = 0;
  if (!payload || !absl::SimpleAtoi(std::string(*payload), &milliseconds)) return std::nullopt;
  return std::chrono::milliseconds(milliseconds);
}

}  // namespace expertd
