// The weight format whose blocks already hold the compute type, and feed the product from shared
// memory. A format that needs decoding does it in its own Multiply, into register operands.
#pragma once

#include <cstddef>

#include "kernels/cuda/layout.h"
#include "kernels/cuda/wgmma.cuh"

namespace expertd::gpu {

template <typename ComputeType>
struct PlainFormat {
  using Element = ComputeType;

  // Starts one step's products of consecutive blocks of `weights` with kWidth rows of `tokens`.
  template <int kWidth, int kBlocks>
  __device__ static void Multiply(Accumulator (&sums)[kBlocks], const std::byte* weights,
                                  const void* tokens, bool accumulate) {
    const std::uint64_t a = SwizzledOperand(weights);
    const std::uint64_t b = SwizzledOperand(tokens);
#pragma unroll
    for (int k = 0; k < kStep / 16; ++k) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        WarpgroupProduct<Element, kWidth>(sums[block], a + block * (kBlockBytes / 16) + 2 * k,
                                          b + 2 * k, accumulate || k > 0);
      }
    }
  }
};

}  // namespace expertd::gpu
