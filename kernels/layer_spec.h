// What one Mixture-of-Experts layer computes, as plain data.
//
// The same letters are used everywhere: T tokens, H hidden size, E experts, K experts per token,
// I expert width. A slot is one of a token's K routes, numbered t * K + k.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "expertd/tensor.h"

namespace expertd {

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxHiddenSize = 16384;
inline constexpr int kMaxExpertWidth = 65536;

// The id of a route that leads to no expert.
inline constexpr std::int32_t kNoExpert = -1;

struct LayerSpec {
  int hidden_size = 0;   // H
  int expert_width = 0;  // I
  int num_experts = 0;   // E
  int top_k = 0;         // K
  // Whether the softmax scores of the K chosen experts are divided by their sum.
  bool renormalize = false;
  // BF16 or F16. Inputs, expert weights, activations and expert outputs are rounded to it.
  DType compute_type = DType::kBF16;
  // The type that holds the router's weights exactly. They are never rounded, since a small error
  // in a logit can choose another expert.
  DType router_type = DType::kBF16;
};

// Refuses a layer that is degenerate or beyond the limits above, naming the field.
absl::Status Validate(const LayerSpec& spec);

template <typename Integer>
constexpr Integer CeilDiv(Integer value, int divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename Integer>
constexpr Integer RoundUp(Integer value, int multiple) {
  return CeilDiv(value, multiple) * multiple;
}

}  // namespace expertd
