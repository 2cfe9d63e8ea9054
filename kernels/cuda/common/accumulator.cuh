// The FP32 sums of an MMA, in registers.
#pragma once

#include "kernels/cuda/common/warp.cuh"

namespace expertd::gpu {

// A warpgroup's result is [kMmaRows, N], and each of its warps has kWarpRows of the rows.
inline constexpr int kMmaRows = 64;
inline constexpr int kWarpRows = kMmaRows / kWarpsPerWarpgroup;
inline constexpr int kMaxMmaWidth = 160;

// N is a multiple of a fragment's width. Four neighbouring lanes, a quad, have the same rows.
inline constexpr int kFragmentWidth = 8;
inline constexpr int kQuadLanes = 4;

// One thread's part of the result. For lane q of quad g in warp w, at[j][half][c] is
//   row 16 * w + 8 * half + g, column 8 * j + 2 * q + c.
// A narrower MMA uses the first N / 8 fragments.
struct Accumulator {
  float at[kMaxMmaWidth / kFragmentWidth][2][2];
};

// The row of this thread's at[j][half][c].
EXPERTD_INLINE int AccumulatorRow(int half) {
  return threadIdx.x % kWarpgroupSize / kWarpSize * kWarpRows + half * (kWarpRows / 2) +
         threadIdx.x % kWarpSize / kQuadLanes;
}

// The column of this thread's at[0][half][0].
EXPERTD_INLINE int AccumulatorColumn() { return threadIdx.x % kQuadLanes * 2; }

// Calls `visit(half, c)`.
template <typename Visitor>
EXPERTD_INLINE void ForEachInFragment(const Visitor& visit) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int c = 0; c < 2; ++c) visit(half, c);
  }
}

// All of Accumulator `d`, as operands 0 to 79 of an asm statement.
#define EXPERTD_FRAGMENT(j) \
  "+f"(d.at[j][0][0]), "+f"(d.at[j][0][1]), "+f"(d.at[j][1][0]), "+f"(d.at[j][1][1])
#define EXPERTD_FIVE_FRAGMENTS(j)                                                                 \
  EXPERTD_FRAGMENT(j), EXPERTD_FRAGMENT(j + 1), EXPERTD_FRAGMENT(j + 2), EXPERTD_FRAGMENT(j + 3), \
      EXPERTD_FRAGMENT(j + 4)
#define EXPERTD_ALL_SUMS                                                            \
  EXPERTD_FIVE_FRAGMENTS(0), EXPERTD_FIVE_FRAGMENTS(5), EXPERTD_FIVE_FRAGMENTS(10), \
      EXPERTD_FIVE_FRAGMENTS(15)

// A compiler fence: no access to `d` moves across it, such as above the wait for an asynchronous
// MMA.
__device__ inline void FenceAccumulator(Accumulator& d) {
  asm volatile("" : EXPERTD_ALL_SUMS::"memory");
}

// Zeroes the columns from kFirstColumn on. Without the fence, the zeros could be made after the
// first asynchronous MMA has begun, and ptxas would then serialise the MMAs.
template <int kFirstColumn = 0, int kCount>
EXPERTD_INLINE void Clear(Accumulator (&sums)[kCount]) {
#pragma unroll
  for (Accumulator& d : sums) {
#pragma unroll
    for (int j = kFirstColumn / kFragmentWidth; j < kMaxMmaWidth / kFragmentWidth; ++j) {
      d.at[j][0][0] = d.at[j][0][1] = d.at[j][1][0] = d.at[j][1][1] = 0;
    }
    FenceAccumulator(d);
  }
}

}  // namespace expertd::gpu
