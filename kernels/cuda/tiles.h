// The shapes of the products' work items, and the choice among them.
#pragma once

#include "kernels/formats.h"

namespace expertd::gpu {

struct Tile {
  int pairs;   // Of blocks of weights.
  int tokens;  // The most rows of activations.
  int groups;  // The warpgroups that share the blocks.
};

// Narrow tiles keep every SM reading when experts get few rows. Wide ones do the most arithmetic
// for each byte that comes from L2, and hold as many sums as the registers allow.
constexpr Tile TileOf(Format format, bool wide) {
  // Two pairs give the 128 activations that share an FP8 scale.
  if (IsFp8(format)) return wide ? Tile{2, 128, 2} : Tile{2, 32, 2};
  // Decoding needs more warps to hide its latency.
  if (format == Format::kMxfp4) return wide ? Tile{2, 160, 2} : Tile{2, 32, 4};
  return wide ? Tile{2, 160, 2} : Tile{1, 64, 2};
}

inline constexpr int kFewestTileTokens = 32;

// Narrow tiles serve while the average expert fills no more than three quarters of one.
constexpr bool WantsWideTiles(Format format, int slots, int experts) {
  return 4 * slots > 3 * TileOf(format, false).tokens * experts;
}

}  // namespace expertd::gpu
