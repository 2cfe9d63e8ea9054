// The activation function, over a thread's sums.
#pragma once

#include "kernels/activation.h"
#include "kernels/cuda/common/accumulator.cuh"

namespace expertd::gpu {

// Works on kCount fragments from `first` on. With a gate, half 0 has the gates and gets the
// results. With none, the halves are swapped and go through the same code in turn, which keeps it
// small. The function is chosen anew in each call: one choice around all the sums would spill them.
template <int kCount, int kAccumulators>
EXPERTD_INLINE void ActivateFragments(const Activation& activation, int first,
                                      Accumulator (&sums)[kAccumulators]) {
  // Calls `visit(half 0, half 1)`.
  const auto for_each_row_pair = [&](const auto& visit) EXPERTD_INLINE_LAMBDA {
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
#pragma unroll
      for (Accumulator& d : sums) {
#pragma unroll
        for (int c = 0; c < 2; ++c) visit(d.at[first + j][0][c], d.at[first + j][1][c]);
      }
    }
  };
  const bool gated = activation.gated;
#pragma unroll 1
  for (int turn = 0; turn < 2; ++turn) {
    WithFunction(activation.function, [&](auto function) EXPERTD_INLINE_LAMBDA {
      for_each_row_pair([&](float& gate, float up) {
        gate = Activate<function()>(activation, gate, gated ? up : 1);
      });
    });
    if (gated) break;
    for_each_row_pair([](float& one, float& other) {
      const float held = one;
      one = other;
      other = held;
    });
  }
}

}  // namespace expertd::gpu
