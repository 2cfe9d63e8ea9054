// Choosing routes, and sorting them by expert, on the CPU.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "model/layer_spec.h"

namespace expertd::cpu {

// One token's way from its E logits to its routes.
class TokenRouter {
 public:
  TokenRouter(const LayerSpec& spec, std::span<const float> logits);

  // Fills `ids`, best first. `selection_bias` may be empty.
  void Choose(std::span<const float> selection_bias, std::span<std::int32_t> ids) const;

  // `expert_scales` may be empty. It can multiply the scores of `ids` by a positive constant.
  void Weigh(std::span<const std::int32_t> ids, std::span<const float> expert_scales,
             std::span<float> weights);

  float score(int expert) const { return scores_[expert]; }

 private:
  const RouterSpec& router_;
  std::span<const float> logits_;
  std::array<float, kMaxExperts> scores_;
};

// Slots sorted by expert are "rows".
struct Plan {
  // Fills the plan for routes [T, K]. The vectors keep their memory from batch to batch.
  void Build(std::span<const std::int32_t> ids, std::span<const float> weights, int top_k,
             int num_experts);

  std::vector<int> first_row;    // [E + 1]
  std::vector<int> row_of_slot;  // Negative for a slot with no expert.
  std::vector<int> token_of_row;
  std::vector<float> weight_of_row;
};

}  // namespace expertd::cpu
