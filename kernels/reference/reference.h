// The definition of a layer, in FP64 with no rounding. Slow; for tests and benchmarks.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/weight_source.h"

namespace expertd::reference {

struct Routes {
  int top_k = 0;                  // K
  std::vector<std::int32_t> ids;  // [T, K]
  std::vector<double> weights;    // [T, K]
};

// The router's logits [T, E] for x [T, H].
absl::StatusOr<std::vector<double>> Logits(const WeightSource& source, int layer,
                                           std::span<const float> x);

// Each token's K experts [T, K], best first; the lowest id wins a tie.
std::vector<std::int32_t> Choose(const LayerSpec& spec, std::span<const double> logits);

// The routes to `ids` [T, K], weighted by their scores.
Routes Weigh(const LayerSpec& spec, std::span<const double> logits, std::vector<std::int32_t> ids);

// The weighted sum [T, H] of the routed experts' outputs.
absl::StatusOr<std::vector<double>> Experts(const WeightSource& source, int layer,
                                            std::span<const float> x, const Routes& routes);

}  // namespace expertd::reference
