// Weights that already hold the compute type, and feed the product from shared memory.
#pragma once

#include "kernels/cuda/multiplier.cuh"

namespace expertd::gpu {

template <typename ComputeType>
struct PlainFormat {
  static constexpr Format kFormat = Format::kBf16;
  using Element = ComputeType;
  static constexpr bool kThreadsRead = false;
  template <Tile kTile>
  using Multiplier = BlockMultiplier<PlainFormat, kTile>;

  // Sums `steps` stages' products of consecutive blocks of weights with kWidth tokens.
  template <int kWidth, int kBlocks, typename Reader>
  EXPERTD_INLINE static void Accumulate(Reader& ring, int steps, int first_block,
                                        Accumulator (&sums)[kBlocks]) {
    __builtin_assume(steps > 0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const auto& stage = ring.Take();
      StartProducts<Element, kWidth>(sums, stage.weights[first_block], stage.tokens, step > 0);
      AwaitProducts<1>();
      if (step > 0) ring.FreePrevious();
    }
    AwaitProducts<0>();
    ring.FreeLatest();
  }
};

}  // namespace expertd::gpu
