// The plan of a few tokens, which every block of the product kernel makes for itself while the
// router's kernel is still ending. That spares a launch, and several trips to L2.
#pragma once

#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/stages.h"
#include "kernels/cuda/top_k.cuh"

namespace expertd::gpu {

// Lives in shared memory. Rows are in the order of their slots, so all blocks agree on them.
class BlockPlan {
 public:
  // One block also writes what finalize and the caller need. The last is the likeliest to be idle.
  __device__ static bool Reports() { return blockIdx.x == gridDim.x - 1; }

  // By kThreads threads, of which this is number `thread`.
  template <int kThreads>
  __device__ void Make(const Pass& pass, int thread) {
    static_assert(kThreads >= kFewSlots && kThreads >= kMaxExperts / 32);
    if (thread < kMaxExperts / 32) seen_[thread] = 0;
    keys_[thread % kFewSlots] = kUnusedKey;
    PrefetchRouterParameters(pass, thread);
    AwaitLogits<kThreads>(pass, thread);
    SyncSome<kThreads>();
#pragma unroll 1
    for (int token = Uniform(thread / kWarpSize); token < pass.tokens;
         token += kThreads / kWarpSize) {
      Choose(pass, token);
    }
    SyncSome<kThreads>();
    if (thread < pass.tokens * pass.kind.top_k) Place(pass, thread);
  }

  ExpertRows tiles[kFewSlots];
  int token_of_row[kFewSlots];
  float weight_of_row[kFewSlots];
  int num_tiles;

 private:
  // A slot's key is twice its expert, plus 1 in exactly one of that expert's slots.
  static constexpr int kUnusedKey = 2 * kMaxExperts;

  template <int kThreads>
  __device__ void AwaitLogits(const Pass& pass, int thread) {
    const int rows = pass.router_shape.rows;
#pragma unroll 1
    for (int i = 4 * thread; i < pass.tokens * rows; i += 4 * kThreads) {
      if (i % rows >= pass.spec.num_experts) continue;
      uint4 bits;
      SpinUntil([&] {
        bits = LoadVolatile(reinterpret_cast<const uint4*>(pass.logits + i));
        return bits.x != 0 && bits.y != 0 && bits.z != 0 && bits.w != 0;
      });
      *reinterpret_cast<uint4*>(logits_ + i) = bits;
    }
  }

  __device__ void Choose(const Pass& pass, int token) {
    const Route route = WithExpertsPerLane<kFewExperts>(pass.spec, [&](auto per_lane) {
      return FindRoute<per_lane()>(pass, logits_, token, Reports());
    });
    if (route.expert == kNoExpert) return;
    const int slot = token * pass.kind.top_k + threadIdx.x % kWarpSize;
    const unsigned bit = 1U << route.expert % 32;
    keys_[slot] = 2 * route.expert + ((atomicOr(&seen_[route.expert / 32], bit) & bit) == 0);
    weights_[slot] = route.weight;
  }

  __device__ void Place(const Pass& pass, int slot) {
    const unsigned expert = keys_[slot] / 2;
    ExpertRows record = {.expert = static_cast<int>(expert)};
    int rank = 0;
    int all_tiles = 0;
#pragma unroll 1
    for (int first = 0; first < pass.tokens * pass.kind.top_k; first += 8) {
#pragma unroll
      for (int other = first; other < first + 8; ++other) {
        const unsigned key = keys_[other];
        all_tiles += key % 2;
        if (key / 2 < expert) ++record.first_row, record.first_tile += key % 2;
        if (key / 2 == expert) ++record.rows, rank += other < slot;
      }
    }
    const int row = expert == kMaxExperts ? -1 : record.first_row + rank;
    if (slot == 0) num_tiles = all_tiles;
    if (row >= 0) {
      if (rank == 0) tiles[record.first_tile] = record;
      token_of_row[row] = slot / pass.kind.top_k;
      weight_of_row[row] = weights_[slot];
    }
    if (!Reports()) return;
    pass.plan.row_of_slot[slot] = row;
    if (row < 0) return;
    pass.plan.weights[slot] = weights_[slot];
    if (pass.routes.rows_of_expert != nullptr) pass.routes.rows_of_expert[expert] = record.rows;
  }

  alignas(16) float logits_[kFewLogits];
  alignas(16) unsigned keys_[kFewSlots];
  float weights_[kFewSlots];
  unsigned seen_[kMaxExperts / 32];  // A bit for each expert.
};

}  // namespace expertd::gpu
