// Reading flags that have limits.
#pragma once

#include "absl/flags/flag.h"
#include "absl/time/time.h"
#include "base/clock.h"
#include "base/status.h"

namespace expertd {

template <typename Value>
absl::StatusOr<Value> FlagInRange(const absl::Flag<Value>& flag, Value least, Value most) {
  const Value value = absl::GetFlag(flag);
  if (value >= least && value <= most) return value;
  return Invalid("--", flag.Name(), " must be ", absl::UnparseFlag<Value>(least), " to ",
                 absl::UnparseFlag<Value>(most), ", got ", absl::UnparseFlag<Value>(value));
}

inline absl::StatusOr<Clock::duration> DurationFlag(const absl::Flag<absl::Duration>& flag,
                                                    absl::Duration least) {
  EXPERTD_ASSIGN_OR_RETURN(const absl::Duration value, FlagInRange(flag, least, absl::Hours(1000)));
  return absl::ToChronoNanoseconds(value);
}

}  // namespace expertd
