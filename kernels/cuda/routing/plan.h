// The plan: which rows each expert multiplies.
//
// Sorted by expert, a batch's slots become the rows of the routed GEMMs. Each expert's rows are
// cut into token tiles. Only indices are sorted: no activations move.
#pragma once

#include <vector_types.h>

#include <cstdint>

namespace expertd::gpu {

// Each token tile has a copy of its expert's record.
struct alignas(16) ExpertRows {
  int expert;  // Among those held.
  int first_row;
  int rows;
  int first_token_tile;
};

// Ints between two counters: atomics on one cache line would queue behind each other.
inline constexpr int kCounterStride = 32;

// In one batch: two latent projections, and two launches for the routed and shared experts.
inline constexpr int kMaxGemmLaunches = 4;

struct Plan {
  float* weights = nullptr;           // [slots]
  int2* placements = nullptr;         // [slots]: a slot's expert, and its rank among that expert's.
  int* row_of_slot = nullptr;         // [slots]; negative for a masked slot.
  int* token_of_row = nullptr;        // [slots]
  float* weight_of_row = nullptr;     // [slots]
  ExpertRows* token_tiles = nullptr;  // [most token tiles]
  int* num_tiles = nullptr;           // [1]

  // The rest must be zero when a batch starts. Finalize clears it.
  // By token tile, the finished panels of the routed experts' up GEMM, and of the shared one's.
  int* routed_progress = nullptr;
  int* shared_progress = nullptr;
  int* slots_of_expert = nullptr;  // [E, kCounterStride]
  int* work_counters = nullptr;    // [kMaxGemmLaunches, kCounterStride], for the tile scheduler.
  // [kFewLogits]. The router never writes +0, so a CTA can poll each logit until it is there.
  float* few_logits = nullptr;
};

// A batch's routes, in memory that the device can address.
struct Routes {
  // [T, K]. What the caller brings is read. The rest is written, unless `ids` is null.
  std::int32_t* ids = nullptr;
  float* weights = nullptr;
  int* rows_of_expert = nullptr;  // [experts held], zero beforehand. Written unless it is null.
};

}  // namespace expertd::gpu
