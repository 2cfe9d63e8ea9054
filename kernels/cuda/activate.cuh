// The activation, over a thread's sums.
#pragma once

#include "kernels/activation.h"
#include "kernels/cuda/wgmma.cuh"

namespace expertd::gpu {

// Works on at[j] for j from `first` to before first + kCount. With a gate, half 0 has the gates and
// gets the results. With none, the two halves take turns through the same code. The function is
// chosen anew for each such run: a choice around all the sums would spill them.
template <int kCount, int kBlocks>
EXPERTD_INLINE void ActivateRun(const Activation& activation, int first,
                                Accumulator (&sums)[kBlocks]) {
  const auto for_each_two_halves = [&](const auto& visit) EXPERTD_INLINE_LAMBDA {
#pragma unroll
    for (int i = 0; i < 2 * kBlocks * kCount; ++i) {
      auto& halves = sums[i / 2 % kBlocks].at[first + i / 2 / kBlocks];
      visit(halves[0][i % 2], halves[1][i % 2]);
    }
  };
  const bool gated = activation.gated;
#pragma unroll 1
  for (int turn = 0; turn < 2; ++turn) {
    WithFunction(activation.function, [&](auto function) EXPERTD_INLINE_LAMBDA {
      for_each_two_halves([&](float& gate, float up) {
        gate = Activate<function()>(activation, gate, gated ? up : 1);
      });
    });
    if (gated) break;
    for_each_two_halves([](float& one, float& other) {
      const float held = one;
      one = other, other = held;
    });
  }
}

}  // namespace expertd::gpu
