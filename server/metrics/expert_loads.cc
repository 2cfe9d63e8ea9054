#include "server/metrics/expert_loads.h"

#include <algorithm>

namespace expertd {
namespace {

// With fewer routes for each expert, chance alone makes even loads look uneven.
constexpr std::int64_t kFewest = 32;
// With more for each, the counts are halved, so that old traffic fades.
constexpr std::int64_t kMost = 4096;

}  // namespace

int ExpertLoads::Add(std::span<const int> rows_of_expert) {
  int touched = 0;
  for (std::size_t expert = 0; expert < rows_of_expert.size(); ++expert) {
    const int rows = rows_of_expert[expert];
    if (rows == 0) continue;
    ++touched;
    totals_[expert] += rows;
    recent_[expert] += rows;
    recent_sum_ += rows;
  }
  if (recent_sum_ > kMost * std::ssize(recent_)) {
    recent_sum_ = 0;
    for (std::int64_t& rows : recent_) {
      rows /= 2;
      recent_sum_ += rows;
    }
  }
  return touched;
}

double ExpertLoads::Imbalance() const {
  if (recent_sum_ < kFewest * std::ssize(recent_)) return 1;
  return static_cast<double>(std::ranges::max(recent_) * std::ssize(recent_)) /
         static_cast<double>(recent_sum_);
}

}  // namespace expertd
