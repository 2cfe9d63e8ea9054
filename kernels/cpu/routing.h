// Choosing routes, and sorting them by expert, on the CPU.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/layer_spec.h"

namespace expertd::cpu {

// Writes one token's K ids and weights, best first, from its E logits.
void ChooseRoutes(const LayerSpec& spec, const float* logits, std::int32_t* ids, float* weights);

// Slots sorted by expert are "rows".
struct Plan {
  // Fills the plan for `ids` [T, K]. The vectors keep their memory from batch to batch.
  void Build(std::span<const std::int32_t> ids, int top_k, int num_experts);

  std::vector<int> first_row;    // [E + 1]
  std::vector<int> row_of_slot;  // Negative for a slot with no expert.
  std::vector<int> token_of_row;
};

}  // namespace expertd::cpu
