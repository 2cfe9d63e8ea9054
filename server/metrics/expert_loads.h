// How evenly each layer's routes fall on its experts.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace expertd {

// Of one layer. Not thread-safe.
class ExpertLoads {
 public:
  explicit ExpertLoads(int experts) : totals_(experts), recent_(experts) {}

  // Adds a batch, and gives the number of experts that it touched.
  int Add(std::span<const int> rows_of_expert);

  std::span<const std::int64_t> totals() const { return totals_; }

  // The busiest expert's recent routes over the mean. It is 1 until there are enough to tell.
  double Imbalance() const;

 private:
  std::vector<std::int64_t> totals_;
  std::vector<std::int64_t> recent_;  // Halved whenever the mean gets large.
  std::int64_t recent_sum_ = 0;
};

}  // namespace expertd
