// The way back from squeezed weights, which only tests need.
#pragma once

#include <cstddef>

#include "kernels/cuda/formats/bf16_squeeze.h"

namespace expertd::gpu {

// Decodes as the GEMM does, and writes `count` plain tiles.
void LaunchUnsqueeze(const std::byte* tiles, int count, int tile_bytes, std::byte* plain_tiles,
                     LaunchChain& chain);

}  // namespace expertd::gpu
