// What a Hopper SM has room for, and the GEMM's tile shapes that follow from it.
#pragma once

#include "kernels/cuda/common/tile_shape.h"

namespace expertd::gpu {

inline constexpr int kMaxSharedBytes = 227 << 10;  // For one CTA.
inline constexpr int kRegistersPerSm = 64 << 10;

// The GEMM's shared memory. It leaves room on the SM for finalize to start.
inline constexpr int kGemmSharedBytes = 222 << 10;
// With few tokens, more reads in flight would only delay the ones that are waited for.
inline constexpr int kFewGemmSharedBytes = 160 << 10;

// A thread's registers with wide tiles, where the consumers take most of the producers' share.
inline constexpr int kWideConsumerRegisters = 224;
inline constexpr int kWideProducerRegisters = 56;

inline constexpr TileShapes kTilesFor16BitWeights = {
    .few = {.panels = 1, .tokens = kFewTokens, .consumers = 2},
    .narrow = {.panels = 1, .tokens = 64, .consumers = 2},
    .wide = {.panels = 2, .tokens = 160, .consumers = 2}};

// Decoding needs more warps to hide its latency.
inline constexpr TileShapes kTilesFor4BitWeights = {
    .few = {.panels = 2, .tokens = kFewTokens, .consumers = 4},
    .narrow = {.panels = 2, .tokens = 32, .consumers = 4},
    .wide = {.panels = 2, .tokens = 160, .consumers = 2}};

// Two panels of gate and up rows give the 128 outputs that share an FP8 scale.
inline constexpr TileShapes kTilesForFp8Activations = {
    .few = {.panels = 1, .tokens = kFewTokens, .consumers = 2},
    .narrow = {.panels = 2, .tokens = 32, .consumers = 2},
    .wide = {.panels = 2, .tokens = 128, .consumers = 2, .token_granule = 64}};

}  // namespace expertd::gpu
