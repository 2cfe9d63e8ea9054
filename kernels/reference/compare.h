// Holds a backend's results to the reference, row by row: one wrong row among thousands is what a
// batcher gets wrong, and a norm over the whole tensor would hide it.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/weight_source.h"

namespace expertd::reference {

// The relative L2 error allowed in any row.
inline constexpr double kRowTolerance = 0.02;

// Logits closer than this may be ranked either way by FP32 arithmetic.
inline constexpr double kRoutingMargin = 1e-5;

// The largest relative L2 error of any row. Fails, naming the row, above kRowTolerance or on any
// value that is not finite.
absl::StatusOr<double> CompareRows(std::span<const float> actual, std::span<const double> expected,
                                   int width);

// CompareRows for a whole layer: x [T, H] as the backend saw it, its `output` [T, H], and the
// `ids` [T, K] that it chose, which may differ from the reference's only within kRoutingMargin.
absl::StatusOr<double> CompareLayer(const WeightSource& source, int layer, std::span<const float> x,
                                    std::span<const std::int32_t> ids,
                                    std::span<const float> output);

}  // namespace expertd::reference
