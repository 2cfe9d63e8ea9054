// What the threads of a warp or a CTA do together, on any architecture.
#pragma once

// Accumulators stay in registers only if every function and lambda that sees them is inlined.
#define EXPERTD_INLINE __device__ __forceinline__
#define EXPERTD_INLINE_LAMBDA __attribute__((always_inline))

namespace expertd::gpu {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;
inline constexpr int kWarpsPerWarpgroup = 4;
inline constexpr int kWarpgroupSize = kWarpsPerWarpgroup * kWarpSize;

// Tells the compiler that the whole warp has this value, so that it can use uniform registers.
__device__ inline int Uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Every lane gets the same bits.
__device__ inline float WarpSum(float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// The largest among each kLanes neighbouring lanes. No value may be negative or NaN.
template <int kLanes = kWarpSize>
__device__ float MaxOverLanes(float magnitude) {
  if constexpr (kLanes == kWarpSize) {
    return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(magnitude)));
  } else {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      magnitude = fmaxf(magnitude, __shfl_xor_sync(kAllLanes, magnitude, distance));
    }
    return magnitude;
  }
}

// __syncthreads for kThreads of the CTA, on named barrier 1.
template <int kThreads>
__device__ void SyncNamedBarrier() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// Only for what a resident CTA is sure to bring about. The bound turns a bug into an error, where
// it would hang the GPU.
template <typename Condition>
__device__ void SpinUntil(const Condition& holds) {
  constexpr int kMaxPolls = 1 << 26;
#pragma unroll 1
  for (int polls = 0; !holds(); ++polls) {
    if (polls == kMaxPolls) __trap();
  }
}

}  // namespace expertd::gpu
