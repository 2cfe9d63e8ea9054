// The way back from squeezed weights, which the product never needs.
#pragma once

#include <cstddef>

#include "kernels/cuda/stages.h"

namespace expertd::gpu {

// Decodes as the products do, and writes `count` plain pairs.
void LaunchUnsqueeze(const std::byte* pairs, int count, int pair_bytes, std::byte* plain_pairs,
                     Chain& chain);

}  // namespace expertd::gpu
