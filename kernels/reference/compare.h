// Holds a backend's results to the reference, row by row: one wrong row among thousands is what a
// batcher gets wrong, and a norm over the whole tensor would hide it.
#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/reference/reference.h"

namespace expertd::reference {

// The relative L2 error allowed in any row.
inline constexpr double kRowTolerance = 0.02;

// The same, where a backend quantises activations to FP8.
inline constexpr double kFp8RowTolerance = 0.08;

// Keys closer than this may be ranked either way by FP32 arithmetic.
inline constexpr double kRoutingMargin = 1e-5;

// Which of the two applies. Only the GPU quantises activations, for GEMMs on FP8 weights.
double ToleranceFor(const Layer& layer, bool on_gpu);

// The largest relative L2 error of any row. Fails, naming the row, above the tolerance or on any
// value that is not finite.
absl::StatusOr<double> CompareRows(std::span<const float> actual, std::span<const double> expected,
                                   int width, double tolerance = kRowTolerance);

// The reference's routes to the `ids` [T, K] that a backend chose. They must be the reference's own
// choice, except in rows where that has a margin under kRoutingMargin.
absl::StatusOr<Routes> FollowChoice(const Layer& layer, std::span<const double> logits,
                                    std::span<const std::int32_t> ids);

// CompareRows for a backend's ids and output, where the router ran on x [T, H].
absl::StatusOr<double> CompareLayer(const Layer& layer, std::span<const float> x,
                                    std::span<const std::int32_t> ids,
                                    std::span<const float> output, bool on_gpu = false);

}  // namespace expertd::reference
