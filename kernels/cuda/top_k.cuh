// One token's experts and weights from its logits, across one warp.
#pragma once

#include <cstdint>

#include "kernels/cuda/ptx.cuh"
#include "kernels/layer_spec.h"

namespace expertd::gpu {

struct Route {
  int expert = kNoExpert;
  float weight = 0;
};

// An integer that orders as the logit does, with NaN below every number and 0 left free.
__device__ inline std::uint32_t RankKey(float logit) {
  const std::uint32_t bits = __float_as_uint(logit + 0.0F);  // Makes -0 tie with 0.
  if (isnan(logit)) return 1;
  return bits >> 31 ? ~bits : bits | 0x80000000U;
}

__device__ inline float LogitOfKey(std::uint32_t key) {
  return __uint_as_float(key >> 31 ? key & 0x7FFFFFFFU : ~key);
}

__device__ inline float WarpSum(float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// Lane k gets the k-th best route, and lanes from K on get none. E is at most 32 * kPerLane.
template <int kPerLane>
__device__ Route ChooseRoute(const LayerSpec& spec, const float* logits) {
  static_assert(kMaxTopK <= kWarpSize);
  const int lane = threadIdx.x % kWarpSize;
  std::uint32_t keys[kPerLane];  // 0 for an expert that is absent or taken.
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = i * kWarpSize + lane;
    keys[i] = expert < spec.num_experts ? RankKey(logits[expert]) : 0;
  }

  Route route;
  std::uint32_t own_key = 0;
  for (int k = 0; k < spec.top_k; ++k) {
    std::uint32_t lane_key = 0;
    int lane_expert = 0;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (keys[i] > lane_key) lane_key = keys[i], lane_expert = i * kWarpSize + lane;
    }
    const std::uint32_t key = __reduce_max_sync(kAllLanes, lane_key);
    const int expert = __reduce_min_sync(kAllLanes, lane_key == key ? lane_expert : kMaxExperts);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (i * kWarpSize + lane == expert) keys[i] = 0;
    }
    if (lane == k) route.expert = expert, own_key = key;
  }

  const float largest = LogitOfKey(__shfl_sync(kAllLanes, own_key, 0));
  const auto score = [&](std::uint32_t key) { return key ? expf(LogitOfKey(key) - largest) : 0; };
  const float own_score = score(own_key);
  float sum = own_score;
  if (!spec.renormalize) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) sum += score(keys[i]);
  }
  route.weight = own_score / WarpSum(sum);
  return route;
}

}  // namespace expertd::gpu
