// What one Mixture-of-Experts layer computes, as plain data.
//
// The same letters are used everywhere: T tokens, H hidden size, E experts, K experts per token,
// I expert width, S shared expert width, and D the size at which routed experts run, which is H
// unless there are latent projections. A slot is one of a token's K routes, numbered t * K + k.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "expertd/tensor.h"
#include "model/activation.h"

namespace expertd {

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxGroups = 32;
inline constexpr int kMaxHiddenSize = 16384;
inline constexpr int kMaxExpertWidth = 65536;

// The id of a route that leads to no expert.
inline constexpr std::int32_t kNoExpert = -1;

// How logits become scores.
enum class Scoring : std::uint8_t { kSoftmax, kSigmoid, kGiven, kSqrtSoftplus };

enum class GroupScore : std::uint8_t { kMax, kTopTwoSum };

// a / sqrt(mean(a^2) + epsilon), times a gain if there is one: a stored vector plus gain_center.
struct Norm {
  bool enabled = false;
  float epsilon = 0;
  bool has_gain = false;
  float gain_center = 0;
};

// From the router's input r to K experts and their weights, in the order of the fields.
struct RouterSpec {
  bool at_caller =
      false;  // Whether requests must bring ids and weights. The layer then has no router.
  bool separate_input = false;  // Whether requests bring r. Otherwise it is the hidden states.
  Norm input_norm;
  float logit_scale = 1;  // logits = logit_scale * W r + bias
  bool has_bias = false;
  Scoring scoring = Scoring::kSoftmax;
  float logit_cap = 0;  // Unless it is 0, a sigmoid is that of logit_cap * tanh(logit / logit_cap).
  bool has_selection_bias = false;  // Added to the scores for the choice, never for the weights.
  bool bias_on_logits = false;      // Whether it is added to the logits instead.
  int groups = 1;                   // Of consecutive experts.
  int kept_groups = 1;              // The choice is made among the best groups alone.
  GroupScore group_score = GroupScore::kMax;
  bool renormalize = false;  // Whether the chosen scores are divided by their sum plus epsilon.
  float epsilon = 0;
  float min_sum = 0;  // Unless it is 0, the least that they are divided by.
  float scale = 1;
  bool has_expert_scales = false;
  // Where a caller brings logits and ids, whether a score of zero or less masks its route. It still
  // counts in the sum.
  bool skip_nonpositive = false;

  // Whether the weights are a softmax over the chosen logits alone. Computed so, they cannot all
  // underflow.
  constexpr bool softmax_of_chosen() const {
    return scoring == Scoring::kSoftmax && renormalize && epsilon == 0 && min_sum == 0;
  }
  // Few models have these, so the GPU keeps their code out of the others' way.
  constexpr bool has_rare_score() const {
    return scoring == Scoring::kSqrtSoftplus || logit_cap != 0;
  }
  constexpr bool has_rare_keys() const { return has_rare_score() || bias_on_logits; }
  // What renormalises chosen scores that have this sum.
  constexpr float DivisorFor(float sum) const {
    return min_sum > 0 && sum + epsilon < min_sum ? min_sum : sum + epsilon;
  }
  constexpr bool uses_groups() const { return kept_groups < groups; }
};

struct LayerSpec {
  int hidden_size = 0;   // H
  int expert_width = 0;  // I
  int num_experts = 0;   // E
  int top_k = 0;         // K
  RouterSpec router;
  Activation activation;         // Of the shared expert too, unless that has its own.
  bool has_biases = false;       // In each GEMM of the routed experts.
  bool weight_on_input = false;  // Whether a route's weight multiplies the expert's input instead.
  int latent_size = 0;           // D, or 0 for no projections.
  Norm latent_norm;              // After the projection in.
  Norm output_norm;              // Of each routed expert's output.
  bool gain_before_output_norm = false;
  Norm sum_norm;              // Of their weighted sum, before the projection out.
  int shared_width = 0;       // S, or 0 for no shared expert.
  bool shared_gated = false;  // Whether its output is multiplied by sigmoid(w . x).
  float shared_scale = 1;     // Multiplies its output.
  bool has_shared_activation = false;
  Activation shared_activation;  // It has a gate if `activation` has.
  // BF16 or F16. Inputs and plain weights are rounded to it, an F16 input as a row with a scale
  // (kernels/row_scale.h).
  DType compute_type = DType::kBF16;
  // The type that holds the router's weights exactly. They are never rounded, since a small error
  // in a logit can choose another expert.
  DType router_type = DType::kBF16;

  // The type that holds the router's weights exactly once they include the gain of its norm.
  constexpr DType held_router_type() const {
    return router.input_norm.has_gain || router_type != compute_type ? DType::kF32 : compute_type;
  }
  // The type that each GEMM's output is rounded to. F16 itself would overflow at 65,504.
  constexpr DType intermediate_type() const {
    return compute_type == DType::kF16 ? DType::kF32 : compute_type;
  }
  constexpr const Activation& ActivationOf(bool shared_expert) const {
    return shared_expert && has_shared_activation ? shared_activation : activation;
  }
  constexpr int routed_size() const { return latent_size > 0 ? latent_size : hidden_size; }  // D
};

struct ExpertRange {
  int first = 0;
  int count = 0;

  // The expert's place in the range, or kNoExpert.
  constexpr int IndexOf(int expert) const {
    return expert >= first && expert < first + count ? expert - first : kNoExpert;
  }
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
