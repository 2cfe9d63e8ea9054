// Squeezing a packed BF16 matrix into the tiles of bf16_squeezed.cuh. All its tiles get the room of
// the one with the most escapes.
#pragma once

#include <cstddef>

#include "kernels/cuda/common/launch_chain.h"
#include "kernels/cuda/gemm/weight_layout.h"

namespace expertd::gpu {

inline constexpr int kPlainTileBytes = kSubtilesPerPanel * kSwizzledSubtileBytes;
// 12 bits a weight, and 8 bytes for each warp.
inline constexpr int kLeastSqueezedBytes = kPlainTileBytes * 12 / 16 + 64;
// A matrix stays plain unless it saves a bit a weight.
inline constexpr int kMostSqueezedBytes = kPlainTileBytes * 15 / 16;
inline constexpr int kSqueezedAlignment = 64;  // What device memory reads at once.

// Raises `most_bytes` to the size that the largest of `count` tiles would have, once squeezed.
void LaunchMeasureSqueezed(const std::byte* plain_tiles, int count, int* most_bytes,
                           LaunchChain& chain);

// `tile_bytes` must be no less than that, and a multiple of 16.
void LaunchSqueeze(const std::byte* plain_tiles, int count, int tile_bytes, std::byte* tiles,
                   LaunchChain& chain);

}  // namespace expertd::gpu
