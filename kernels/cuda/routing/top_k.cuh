// One token's experts and weights from its logits, across one warp.
//
// For a few tokens this code runs once, from a cold instruction cache, where every branch taken is
// a trip to L2. So it selects where it could branch.
#pragma once

#include <cstdint>

#include "kernels/activation.h"
#include "kernels/cuda/common/memory_access.cuh"
#include "kernels/cuda/common/warp.cuh"
#include "kernels/cuda/routing/batch_params.h"

namespace expertd::gpu {

// An integer that orders as the value does, with NaN below every number and 0 left free.
__device__ inline std::uint32_t RankKey(float value) {
  const std::uint32_t bits = __float_as_uint(value + 0.0F);  // Makes -0 tie with 0.
  return isnan(value) ? 1 : bits ^ (static_cast<std::int32_t>(bits) >> 31 | 0x80000000U);
}

__device__ inline float ValueOfKey(std::uint32_t key) {
  return __uint_as_float(key >> 31 ? key & 0x7FFFFFFFU : ~key);
}

// E is at most 32 * kPerLane. Lane k stands for slot k.
template <int kPerLane>
class TokenRouter {
 public:
  static_assert(kMaxTopK <= kWarpSize && kMaxGroups <= kWarpSize,
                "each slot and group needs a lane");

  // ScoreOf may be called only if `weighs` is set.
  __device__ TokenRouter(const BatchParams& params, const float* logits, bool weighs)
      : params_(params), router_(params.spec.router), logits_(logits) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const std::uint32_t key = RankKey(logits_[min(ExpertAt(i), last_expert())]);
      keys_[i] = ExpertAt(i) <= last_expert() ? key : 0;
    }
    const bool scores = (weighs && !router_.softmax_of_chosen()) || router_.has_selection_bias ||
                        router_.uses_groups();
    if (router_.scoring != Scoring::kSoftmax || !scores) return;
    std::uint32_t largest = 0;
    for (const std::uint32_t key : keys_) largest = max(largest, key);
    largest_ = ValueOfKey(__reduce_max_sync(kAllLanes, largest));
    float sum = 0;
    for (const std::uint32_t key : keys_) sum += key ? Exp(ValueOfKey(key) - largest_) : 0;
    inverse_sum_ = Reciprocal(WarpSum(sum));
  }

  // The k-th best expert, or kNoExpert from lane K on. Call it once.
  __device__ int Choose() {
    // With no bias the logits are ranked: scores saturate, and would make false ties.
    if (params_.selection_bias != nullptr && router_.has_rare_keys()) {
      AddSelectionBias([&](float z) { return router_.bias_on_logits ? z : RareScore(z); });
    } else if (params_.selection_bias != nullptr) {
      AddSelectionBias([&](float z) { return Score(z); });
    }
    if (router_.uses_groups()) MaskGroups();

    int chosen = kNoExpert;
#pragma unroll 1
    for (int k = 0; k < params_.spec.top_k; ++k) {
      std::uint32_t lane_key = 0;
      int lane_expert = 0;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        if (keys_[i] > lane_key) {
          lane_key = keys_[i];
          lane_expert = ExpertAt(i);
        }
      }
      const std::uint32_t key = __reduce_max_sync(kAllLanes, lane_key);
      const int expert = __reduce_min_sync(kAllLanes, lane_key == key ? lane_expert : kMaxExperts);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        if (ExpertAt(i) == expert) keys_[i] = 0;
      }
      if (lane() == k) chosen = expert;
    }
    return chosen;
  }

  // The score of each lane's expert. It may lack a common divisor, which Weigh then supplies.
  __device__ float ScoreOf(int expert) const {
    const float logit = expert == kNoExpert ? -INFINITY : logits_[expert];
    if (router_.has_rare_score()) return expert == kNoExpert ? 0 : RareScore(logit);
    const float score = router_.softmax_of_chosen()
                            ? Exp(logit - ValueOfKey(__reduce_max_sync(kAllLanes, RankKey(logit))))
                            : Score(logit);
    return expert == kNoExpert ? 0 : score;
  }

  __device__ float Weigh(int expert, float score) const {
    if (router_.renormalize) score = __fdividef(score, router_.DivisorFor(WarpSum(score)));
    if (expert == kNoExpert) return 0;
    return score * router_.scale * (params_.expert_scales ? params_.expert_scales[expert] : 1);
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarpSize; }
  __device__ static int ExpertAt(int i) { return i * kWarpSize + lane(); }

  __device__ int last_expert() const { return params_.spec.num_experts - 1; }

  __device__ float Score(float logit) const {
    const bool softmax = router_.scoring == Scoring::kSoftmax;
    const float power = Exp(softmax ? logit - largest_ : -logit);
    const float sigmoid = Reciprocal(1 + power);
    const float unless_softmax = router_.scoring == Scoring::kSigmoid ? sigmoid : logit;
    return softmax ? power * inverse_sum_ : unless_softmax;
  }

  // In place of Score, if the router has_rare_score. It then has no groups.
  __device__ float RareScore(float logit) const {
    if (router_.scoring == Scoring::kSqrtSoftplus) return SqrtSoftplus(logit);
    return TimesSigmoid(1, SoftCap(logit, router_.logit_cap));
  }

  // Each key goes from a logit to `of_logit(logit)` plus its expert's bias.
  template <typename OfLogit>
  __device__ void AddSelectionBias(const OfLogit& of_logit) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const float bias = params_.selection_bias[min(ExpertAt(i), last_expert())];
      const std::uint32_t key = RankKey(of_logit(ValueOfKey(keys_[i])) + bias);
      keys_[i] = keys_[i] ? key : 0;
      if (i % 8 == 7) __syncwarp();  // Bounds the loads in flight, and their registers.
    }
  }

  // Each group is scored by `team` neighbouring lanes.
  __device__ void MaskGroups() {
    const int size = params_.spec.num_experts / router_.groups;
    // The largest power of two that gives every group a team within the warp.
    const int team_bits = __clz(router_.groups - 1) - __clz(kWarpSize - 1);
    const int team = 1 << team_bits;
    const int group = lane() >> team_bits;
    const bool by_max = router_.group_score == GroupScore::kMax;
    constexpr int kInFlight = 4;
    std::uint32_t first = 0;  // The group's two best keys.
    std::uint32_t second = 0;
    const auto take = [&](std::uint32_t key) {
      second = max(second, min(first, key));
      first = max(first, key);
    };
    const int end = min(group + 1, router_.groups) * size;
    const bool biased = params_.selection_bias != nullptr;
#pragma unroll 1
    for (int next = group * size + (lane() & (team - 1)); next < end; next += kInFlight * team) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int e = min(next + i * team, end - 1);
        const float key = Score(logits_[e]) + (biased ? params_.selection_bias[e] : 0);
        take(next + i * team < end ? RankKey(by_max && !biased ? logits_[e] : key) : 0);
      }
    }
#pragma unroll 1
    for (int distance = 1; distance < team; distance *= 2) {
      const std::uint32_t other_second = __shfl_xor_sync(kAllLanes, second, distance);
      take(__shfl_xor_sync(kAllLanes, first, distance));
      second = max(second, other_second);
    }
    const std::uint32_t key = by_max ? first : RankKey(ValueOfKey(first) + ValueOfKey(second));

    int better = 0;
#pragma unroll 1
    for (int other = 0; other < router_.groups; ++other) {
      const std::uint32_t other_key = __shfl_sync(kAllLanes, key, other * team);
      better += other_key > key || (other_key == key && other < group);
    }
    const std::uint32_t kept = __ballot_sync(kAllLanes, better < router_.kept_groups);
    // Divides by `size` with a multiplication, which is exact below kMaxExperts.
    const int reciprocal = CeilDiv(kMaxExperts * kMaxExperts, size);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int own_group = ExpertAt(i) * reciprocal / (kMaxExperts * kMaxExperts);
      if ((kept >> (own_group * team % kWarpSize) & 1) == 0) keys_[i] = 0;
    }
  }

  const BatchParams& params_;
  const RouterSpec& router_;
  const float* logits_;
  std::uint32_t keys_[kPerLane];  // 0 for an expert that is absent, masked or taken.
  float largest_ = 0;
  float inverse_sum_ = 0;
};

// Calls `visit` with a kPerLane that covers the layer's experts, as a compile-time constant.
#pragma nv_exec_check_disable
template <int kMost = kMaxExperts, int kPerLane = 4, typename Visitor>
__host__ __device__ auto WithExpertsPerLane(const LayerSpec& spec, const Visitor& visit) {
  if constexpr (kPerLane * kWarpSize < kMost) {
    if (spec.num_experts > kPerLane * kWarpSize) {
      return WithExpertsPerLane<kMost, 2 * kPerLane>(spec, visit);
    }
  }
  return visit(std::integral_constant<int, kPerLane>());
}

// By at least a warp.
__device__ inline void PrefetchRouterParameters(const BatchParams& params, int thread) {
  constexpr int kPerLine = 128 / sizeof(float);
  if (thread * kPerLine >= params.spec.num_experts) return;
  for (const float* vector : {params.selection_bias, params.expert_scales}) {
    if (vector != nullptr) PrefetchToL2(vector + thread * kPerLine);
  }
}

struct Route {
  int expert = kNoExpert;
  float weight = 0;
};

// This lane's slot of `token`, with the expert numbered among those held. With `report`, it also
// tells the caller the route; without, the weight is found only if the GEMM needs it.
template <int kPerLane>
__device__ Route FindRoute(const BatchParams& params, const float* logits, int token, bool report) {
  const bool exists = threadIdx.x % kWarpSize < params.kind.top_k;
  const int slot = token * params.kind.top_k + threadIdx.x % kWarpSize;
  Route route;
  if (exists && params.kind.has_ids()) route.expert = params.routes.ids[slot];
  if (params.kind.given == Given::kIdsAndWeights) {
    if (exists) route.weight = params.routes.weights[slot];
  } else {
    const bool weighs = report || params.spec.weight_on_input;
    TokenRouter<kPerLane> router(params, logits + token * params.router_layout.rows, weighs);
    report = report && exists && params.routes.ids != nullptr;
    if (!params.kind.has_ids()) {
      route.expert = router.Choose();
      if (report) params.routes.ids[slot] = route.expert;
    }
    if (!weighs) return {params.held.IndexOf(route.expert)};
    const float score = router.ScoreOf(route.expert);
    route.weight = router.Weigh(route.expert, score);
    if (params.kind.has_ids() && params.spec.router.skip_nonpositive && score <= 0) route = {};
    if (report) params.routes.weights[slot] = route.weight;
  }
  route.expert = params.held.IndexOf(route.expert);
  return route;
}

}  // namespace expertd::gpu
