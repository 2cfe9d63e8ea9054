// The kernels that lead from hidden states to a plan.
#pragma once

#include <cstddef>

#include "kernels/cuda/common/launch_chain.h"
#include "kernels/cuda/common/matrix.h"
#include "kernels/cuda/routing/batch_params.h"

namespace expertd::gpu {

// At load: writes `router` [E, H] in the RouterLayout, into zeroed memory.
void LaunchPackRouter(const LayerSpec& spec, const float* router, std::byte* packed,
                      LaunchChain& chain);

// Writes the logits. `input` must be complete before the chain starts. `inverse_rms` [T] is null if
// the router has no norm.
void LaunchRouter(const BatchParams& params, const Matrix& input, const float* inverse_rms,
                  LaunchChain& chain);

// From the logits, or the caller's routes, to the plan: first each token's top K, and then the sort
// by expert. In Regime::kFew the GEMM kernel sorts, and it follows the router without a top-k.
void LaunchTopK(const BatchParams& params, LaunchChain& chain);
void LaunchSort(const BatchParams& params, LaunchChain& chain);

}  // namespace expertd::gpu
