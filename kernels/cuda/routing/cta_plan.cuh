// The plan of a few tokens, which every CTA of the GEMM kernel makes for itself while the
// kernel before it is still ending. That spares launches, and several trips to L2.
#pragma once

#include "kernels/cuda/arch/sm90/dependent_launch.cuh"
#include "kernels/cuda/routing/top_k.cuh"

namespace expertd::gpu {

// Lives in shared memory. Rows are in the order of their slots, so all CTAs agree on them.
class CtaPlan {
 public:
  // One CTA also writes what finalize and the caller need. The last is the likeliest to be idle.
  __device__ static bool Reports() { return blockIdx.x == gridDim.x - 1; }

  // By kThreads threads, of which this is number `thread`.
  template <int kThreads>
  __device__ void Make(const BatchParams& params, int thread) {
    static_assert(kThreads >= kFewSlots && kThreads >= kSeenWords,
                  "a thread has a slot and a word");
    if (params.polls_logits()) {
      ChooseRoutes<kThreads>(params, thread);
    } else if (thread < kFewSlots) {
      ReadRoute(params, thread);
    }
    SyncNamedBarrier<kThreads>();
    if (thread < params.tokens * params.kind.top_k) Place(params, thread);
  }

  ExpertRows token_tiles[kFewSlots];
  int token_of_row[kFewSlots];
  float weight_of_row[kFewSlots];
  int num_tiles;

 private:
  static constexpr int kSeenWords = kMaxExperts / 32;

  // A slot's key is twice its expert, plus 1 in one of that expert's slots for each of its token
  // tiles. So the odd keys count the tiles. Only a caller's repeated ids can fill a second one.
  static constexpr int kUnusedKey = 2 * kMaxExperts;

  // From the top-k kernel, which has ranked each expert's slots.
  __device__ void ReadRoute(const BatchParams& params, int slot) {
    keys_[slot] = kUnusedKey;
    if (slot >= params.tokens * params.kind.top_k) return;
    AwaitPreviousKernel();
    const auto [expert, rank] = params.plan.placements[slot];
    weights_[slot] = params.plan.weights[slot];
    if (expert != kNoExpert) keys_[slot] = 2 * expert + (rank % kFewTokens == 0);
  }

  template <int kThreads>
  __device__ void ChooseRoutes(const BatchParams& params, int thread) {
    if (thread < kSeenWords) seen_[thread] = 0;
    keys_[thread % kFewSlots] = kUnusedKey;
    PrefetchRouterParameters(params, thread);
    AwaitLogits<kThreads>(params, thread);
    SyncNamedBarrier<kThreads>();
#pragma unroll 1
    for (int token = Uniform(thread / kWarpSize); token < params.tokens;
         token += kThreads / kWarpSize) {
      Choose(params, token);
    }
  }

  // A thread polls four logits at a time: see Plan::few_logits.
  template <int kThreads>
  __device__ void AwaitLogits(const BatchParams& params, int thread) {
    const int rows = params.router_layout.rows;
#pragma unroll 1
    for (int i = 4 * thread; i < params.tokens * rows; i += 4 * kThreads) {
      if (i % rows >= params.spec.num_experts) continue;
      uint4 bits;
      SpinUntil([&] {
        bits = LoadRelaxed(reinterpret_cast<const uint4*>(params.logits + i));
        return bits.x != 0 && bits.y != 0 && bits.z != 0 && bits.w != 0;
      });
      *reinterpret_cast<uint4*>(logits_ + i) = bits;
    }
  }

  __device__ void Choose(const BatchParams& params, int token) {
    const Route route = WithExpertsPerLane<kFewExperts>(params.spec, [&](auto per_lane) {
      return FindRoute<per_lane()>(params, logits_, token, Reports());
    });
    if (route.expert == kNoExpert) return;
    const int slot = token * params.kind.top_k + threadIdx.x % kWarpSize;
    const unsigned bit = 1U << route.expert % 32;
    keys_[slot] = 2 * route.expert + ((atomicOr(&seen_[route.expert / 32], bit) & bit) == 0);
    weights_[slot] = route.weight;
  }

  // Each thread sorts its own slot, by counting the keys before it.
  __device__ void Place(const BatchParams& params, int slot) {
    const unsigned expert = keys_[slot] / 2;
    ExpertRows record = {.expert = static_cast<int>(expert)};
    constexpr int kUnroll = 8;
    int rank = 0;
    int all_tiles = 0;
#pragma unroll 1
    for (int first = 0; first < params.tokens * params.kind.top_k; first += kUnroll) {
#pragma unroll
      for (int other = first; other < first + kUnroll; ++other) {
        const unsigned key = keys_[other];
        all_tiles += key % 2;
        if (key / 2 < expert) {
          ++record.first_row;
          record.first_token_tile += key % 2;
        }
        if (key / 2 == expert) {
          ++record.rows;
          rank += other < slot;
        }
      }
    }
    const int row = expert == kMaxExperts ? -1 : record.first_row + rank;
    if (slot == 0) num_tiles = all_tiles;
    if (row >= 0) {
      if (rank % kFewTokens == 0) token_tiles[record.first_token_tile + rank / kFewTokens] = record;
      token_of_row[row] = slot / params.kind.top_k;
      weight_of_row[row] = weights_[slot];
    }
    if (!Reports()) return;
    params.plan.row_of_slot[slot] = row;
    if (row < 0) return;
    if (params.polls_logits()) params.plan.weights[slot] = weights_[slot];
    if (params.routes.rows_of_expert != nullptr) params.routes.rows_of_expert[expert] = record.rows;
  }

  alignas(16) float logits_[kFewLogits];
  alignas(16) unsigned keys_[kFewSlots];
  float weights_[kFewSlots];
  unsigned seen_[kSeenWords];  // A bit for each expert.
};

}  // namespace expertd::gpu
