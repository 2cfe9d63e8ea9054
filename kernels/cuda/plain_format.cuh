// Weights that already hold the compute type, and feed the product from shared memory.
#pragma once

#include "kernels/cuda/stage_ring.cuh"

namespace expertd::gpu {

template <typename ComputeType>
struct PlainFormat {
  static constexpr Format kFormat = Format::kPlain;
  using Element = ComputeType;

  // Sums `steps` stages' products of consecutive blocks of weights with kWidth tokens.
  template <int kWidth, int kBlocks, typename Reader>
  EXPERTD_INLINE static void Accumulate(Reader& ring, int steps, int first_block,
                                        Accumulator (&sums)[kBlocks]) {
    __builtin_assume(steps > 0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const auto& stage = ring.Take();
      const std::uint64_t a = SwizzledOperand(stage.weights[first_block]);
      const std::uint64_t b = SwizzledOperand(stage.tokens);
      BeginProducts();
#pragma unroll
      for (int k = 0; k < kProductsPerStep; ++k) {
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          WarpgroupProduct<Element, kWidth>(sums[block],
                                            a + block * (BlockBytes(kFormat) / 16) + 2 * k,
                                            b + 2 * k, step > 0 || k > 0);
        }
      }
      CommitProducts();
      AwaitProducts<1>();
      if (step > 0) ring.FreePrevious();
    }
    AwaitProducts<0>();
    ring.FreeLatest();
  }
};

}  // namespace expertd::gpu
