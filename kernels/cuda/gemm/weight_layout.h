// How a weight matrix lies in device memory. docs/kernels.md has a drawing.
//
// Its rows, with gate and up interleaved if it has both, are cut into panels of 128, and its inputs
// into k-tiles. One panel by one k-tile is a weight tile, which is two subtiles of 64 rows. Tiles
// are stored [panel][k-tile], each as the very bytes that the main loop reads from shared memory,
// so that one TMA copy fetches it. All of a matrix's tiles have one size. Padding is zeros.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/common/swizzle.h"
#include "model/formats.h"

namespace expertd::gpu {

inline constexpr int kSubtileRows = 64;
inline constexpr int kSubtilesPerPanel = 2;
inline constexpr int kPanelRows = kSubtilesPerPanel * kSubtileRows;

// A subtile that an MMA reads as it is, in swizzled rows.
inline constexpr int kSwizzledSubtileBytes = kSubtileRows * kKTileBytes;

// An MMA gives each thread the sums of two rows that are 8 apart: the halves of a row pair. They
// are one output's gate and up or, with no gate, two neighbouring outputs.
inline constexpr int kPanelRowPairs = kPanelRows / 2;

// Where half of a row pair lies. Neighbouring pairs go to the same thread in a panel's two
// subtiles, so that a thread with both can store its outputs in one access.
constexpr int PackedRow(int row_pair, int half) {
  constexpr int kWarpsPerSubtile = 4;
  constexpr int kQuadsPerWarp = 8;
  constexpr int kPairsPerWarp = kQuadsPerWarp * kSubtilesPerPanel;
  const int panel = row_pair / kPanelRowPairs;
  const int warp = row_pair / kPairsPerWarp % kWarpsPerSubtile;
  const int quad = row_pair / kSubtilesPerPanel % kQuadsPerWarp;
  const int subtile = row_pair % kSubtilesPerPanel;
  return panel * kPanelRows + subtile * kSubtileRows + kSubtileRows / kWarpsPerSubtile * warp +
         kQuadsPerWarp * half + quad;
}

// `gate_or_up` is 0 for the gate matrix, and 1 for up.
constexpr int PackedRowOfOutput(bool gated, int gate_or_up, int output) {
  return gated ? PackedRow(output, gate_or_up) : PackedRow(output / 2, output % 2);
}

// With FP8 activations, the scales of one weight tile. TMA moves no fewer than 16 bytes.
struct alignas(16) TileScales {
  float of_half[2];
};

// Applied to a row's finished sum.
struct alignas(8) Affine {
  float scale;
  float bias;
};

// The sizes that a format decides.
struct FormatSizes {
  int k_tile_inputs = 0;
  int tile_bytes = 0;
  int min_tile_bytes = 0;  // Less than `tile_bytes` if the format can squeeze its tiles.
  bool has_row_scales = false;
  bool has_tile_scales = false;
};

// One packed matrix: Affine [rows] and TileScales [panels, k-tiles] if it has them, then its tiles.
struct PackedShape {
  static constexpr int kAlignment = 256;

  PackedShape() = default;
  PackedShape(const GemmSpec& gemm, const FormatSizes& sizes, bool squeezes)
      : gated(gemm.gated()),
        has_affine(gemm.biased() || sizes.has_row_scales),
        panels(CeilDiv(gemm.shape.outputs * (gated ? 2 : 1), kPanelRows)),
        k_tiles(CeilDiv(gemm.shape.inputs, sizes.k_tile_inputs)),
        scales_offset(has_affine ? panels * kPanelRows * int{sizeof(Affine)} : 0),
        tile_bytes(sizes.tile_bytes) {
    const int scales_bytes = sizes.has_tile_scales ? weight_tiles() * int{sizeof(TileScales)} : 0;
    tiles_offset = RoundUp(scales_offset + scales_bytes, kAlignment);
    // The zeros of padded inputs would keep a matrix from shrinking.
    const bool padded = gemm.shape.inputs % sizes.k_tile_inputs != 0;
    min_tile_bytes = squeezes && !padded ? sizes.min_tile_bytes : tile_bytes;
  }

  constexpr int weight_tiles() const { return panels * k_tiles; }
  bool squeezable() const { return min_tile_bytes < tile_bytes; }

  std::int64_t BytesWith(int bytes_of_a_tile) const {
    return RoundUp(tiles_offset + std::int64_t{weight_tiles()} * bytes_of_a_tile, kAlignment);
  }
  std::int64_t most_bytes() const { return BytesWith(tile_bytes); }
  std::int64_t least_bytes() const { return BytesWith(min_tile_bytes); }

  bool gated = false;
  bool has_affine = false;
  int panels = 0;
  int k_tiles = 0;
  int scales_offset = 0;
  int tiles_offset = 0;
  int tile_bytes = 0;  // Before any squeezing.
  int min_tile_bytes = 0;
};

// Where a packed matrix lies. Its tiles are smaller than its shape says if it is squeezed.
struct alignas(16) HeldMatrix {
  std::byte* data = nullptr;
  int tile_bytes = 0;
};

}  // namespace expertd::gpu
