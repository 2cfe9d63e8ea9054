// The shapes of the products' work items, and the choice among them.
#pragma once

#include <cstdint>

#include "model/formats.h"

namespace expertd::gpu {

enum class Regime : std::uint8_t {
  kFew,     // So few tokens that latency counts. The product kernel makes its own plan.
  kNarrow,  // Experts get few rows, and every SM must keep reading.
  kWide,    // The most arithmetic for each byte from L2: as many sums as the registers hold.
  kTwin,    // Wide, with two SMs that split a tile's rows and get the same weights from one read.
};

struct Tile {
  int pairs;        // Of blocks of weights.
  int tokens;       // The most rows of activations.
  int groups;       // The warpgroups that share the blocks.
  int granule = 8;  // Rows cost the same up to a multiple of this.
  int cluster = 1;  // The blocks of threads that share an item, each with `tokens` of its own.

  constexpr int item_tokens() const { return cluster * tokens; }
};

inline constexpr int kFewTokens = 16;
inline constexpr int kFewExperts = 512;
inline constexpr int kFewSlots = 256;
inline constexpr int kFewLogits = 2048;

constexpr Tile TileOf(Format format, Regime regime) {
  const auto pick = [&](Tile few, Tile narrow, Tile wide) {
    if (regime == Regime::kTwin) wide.cluster = 2;
    return regime == Regime::kFew ? few : regime == Regime::kNarrow ? narrow : wide;
  };
  constexpr Tile kFewTile = {1, kFewTokens, 2};
  // Two pairs give the 128 activations that share an FP8 scale.
  if (HasFp8Activations(format)) return pick(kFewTile, {2, 32, 2}, {2, 128, 2, 64});
  // Decoding needs more warps to hide its latency.
  if (format == Format::kMxfp4) return pick({2, kFewTokens, 4}, {2, 32, 4}, {2, 160, 2});
  return pick(kFewTile, {1, 64, 2}, {2, 160, 2});
}

// Whether activations lie in memory in E4M3. Those of a few tokens are quantised as they are read,
// which spares a launch and lets twice as many SMs share the work.
constexpr bool StoresFp8(Format format, const Tile& tile) {
  return HasFp8Activations(format) && tile.pairs == 2;
}

// Narrow tiles serve while the average expert fills no more than three quarters of one.
constexpr Regime RegimeOf(Format format, int slots, int experts) {
  if (slots > TileOf(format, Regime::kWide).tokens * experts) return Regime::kTwin;
  const bool wide = 4 * slots > 3 * TileOf(format, Regime::kNarrow).tokens * experts;
  return wide ? Regime::kWide : Regime::kNarrow;
}

}  // namespace expertd::gpu
