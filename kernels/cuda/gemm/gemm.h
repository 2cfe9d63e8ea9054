// The work that one launch of the GEMM kernel is given.
#pragma once

#include <array>

#include "kernels/cuda/common/matrix.h"
#include "kernels/cuda/common/tile_shape.h"
#include "kernels/cuda/gemm/weight_layout.h"
#include "model/activation.h"

namespace expertd::gpu {

// output = activation(row_weight * matrix * input + bias). A routed GEMM is a grouped one, with the
// plan's rows for each expert. Any other has one matrix, and a row for each token.
struct GemmArgs {
  // Whether the input has a row for each token, while the output has the plan's rows.
  constexpr bool gathers() const { return routed && activated; }
  constexpr bool is_down() const { return awaited_panels > 0; }

  const HeldMatrix* matrices = nullptr;  // One for each expert held, or just one.
  PackedShape shape;
  Matrix input;
  Matrix output;
  bool routed = false;
  bool activated = false;  // Whether it is an up GEMM.
  Activation activation;   // If so, its function.
  int work_panels = 0;     // Of a work tile: the TileShape's, or fewer to spread the work better.
  // By token tile. An up GEMM counts its finished panels here, and its down GEMM awaits them all.
  int* progress = nullptr;
  int awaited_panels = 0;
};

// GEMMs that share a kernel and a launch. One that awaits another comes after it.
struct GemmList {
  std::array<GemmArgs, 4> gemms;
  int count = 0;
  bool routed = false;  // Whether any is.
  Regime regime = Regime::kNarrow;
  int* work_counter = nullptr;  // Zero beforehand.
};

// With FP8 activations, whether they lie in memory in E4M3. That needs a tile that makes a whole
// scale group. Smaller tiles, for a few tokens, read BF16 and quantise it on the way, which spares
// a launch and lets twice as many SMs share the work.
constexpr bool StoresFp8(const TileShape& tile) {
  return tile.panels * kPanelRowPairs == kFp8Group;
}

}  // namespace expertd::gpu
