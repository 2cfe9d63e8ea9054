// The shapes of the GEMM's work tiles, and the choice among them.
#pragma once

#include <cstdint>

namespace expertd::gpu {

enum class Regime : std::uint8_t {
  kFew,      // So few tokens that latency counts. The GEMM kernel makes its own plan.
  kNarrow,   // Experts get few rows, and every SM must keep reading weights.
  kWide,     // The most arithmetic for each byte from L2: as many sums as the registers hold.
  kCluster,  // Wide, with two CTAs that split the tokens and share one multicast of the weights.
};

// The limits of Regime::kFew. Those on experts and logits hold only if the router runs.
inline constexpr int kFewTokens = 16;
inline constexpr int kFewExperts = 512;
inline constexpr int kFewSlots = 256;
inline constexpr int kFewLogits = 2048;

struct TileShape {
  int panels;             // Of 128 weight rows each.
  int tokens;             // The most rows of activations that one CTA takes.
  int consumers;          // Warpgroups.
  int token_granule = 8;  // Rows cost the same up to a multiple of this.
  int cluster = 1;        // The CTAs that share a work tile, each with `tokens` of its own.

  constexpr int cluster_tokens() const { return cluster * tokens; }
};

// A format's shapes.
struct TileShapes {
  constexpr TileShape operator[](Regime regime) const {
    if (regime == Regime::kFew) return few;
    if (regime == Regime::kNarrow) return narrow;
    TileShape shape = wide;
    if (regime == Regime::kCluster) shape.cluster = 2;
    return shape;
  }

  // Narrow tiles serve while the average expert fills no more than three quarters of one.
  constexpr Regime RegimeFor(int rows, int experts) const {
    if (rows > wide.tokens * experts) return Regime::kCluster;
    return 4 * rows > 3 * narrow.tokens * experts ? Regime::kWide : Regime::kNarrow;
  }

  TileShape few;
  TileShape narrow;
  TileShape wide;
};

}  // namespace expertd::gpu
