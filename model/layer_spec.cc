#include "model/layer_spec.h"

#include <algorithm>

#include "base/status.h"

namespace expertd {
namespace {

absl::Status CheckRange(const char* field, int value, int least, int most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return Invalid(field, " must be ", least, " to ", most, ", got ", value);
}

absl::Status CheckGroups(const LayerSpec& spec) {
  const RouterSpec& router = spec.router;
  EXPERTD_RETURN_IF_ERROR(CheckRange("n_group", router.groups, 1, kMaxGroups));
  EXPERTD_RETURN_IF_ERROR(CheckRange("topk_group", router.kept_groups, 1, router.groups));
  if (spec.num_experts % router.groups != 0) {
    return Invalid("n_group must divide the ", spec.num_experts, " experts, got ", router.groups);
  }
  const int group_size = spec.num_experts / router.groups;
  if (router.uses_groups() && router.group_score == GroupScore::kTopTwoSum && group_size < 2) {
    return Invalid("n_group leaves one expert a group, and a group's score is the sum of two");
  }
  if (router.kept_groups * group_size >= spec.top_k) return absl::OkStatus();
  return Invalid("topk_group keeps ", router.kept_groups * group_size,
                 " experts, fewer than the number of experts per token, ", spec.top_k);
}

absl::Status CheckRouter(const RouterSpec& router) {
  if (router.at_caller && (router.separate_input || router.input_norm.enabled || router.has_bias ||
                           router.has_selection_bias || router.has_expert_scales)) {
    return Invalid("a layer that its caller routes has no router's input or tensors");
  }
  if (router.logit_cap < 0 || (router.logit_cap > 0 && router.scoring != Scoring::kSigmoid)) {
    return Invalid("a cap on the logits must be above 0, and needs sigmoid scores");
  }
  if (router.bias_on_logits && !router.has_selection_bias) {
    return Invalid("selection_bias_on_logits needs a selection bias");
  }
  if (router.has_rare_keys() && router.uses_groups()) {
    return Invalid("n_group is not supported with sqrtsoftplus, capped logits or a bias on them");
  }
  if (router.min_sum >= 0) return absl::OkStatus();
  return Invalid("the least sum of the weights must not be negative, got ", router.min_sum);
}

absl::Status CheckActivation(const Activation& activation) {
  if (activation.clamps() && !(activation.gated && activation.limit > 0)) {
    return Invalid("a clamped activation needs a gate, and a swiglu_limit above 0");
  }
  if (!activation.clamps() &&
      (activation.limit != 0 || activation.alpha != 1 || activation.up_offset != 0)) {
    return Invalid("swiglu_limit, swiglu_alpha and swiglu_up_offset need a clamped activation");
  }
  if (activation.up_limit < 0 ||
      (activation.up_limit > 0 && activation.function != Function::kSitu)) {
    return Invalid("swiglu_up_limit must be above 0, and needs the activation situ");
  }
  return absl::OkStatus();
}

absl::Status CheckOptions(const LayerSpec& spec) {
  EXPERTD_RETURN_IF_ERROR(CheckActivation(spec.activation));
  EXPERTD_RETURN_IF_ERROR(About("the shared expert", CheckActivation(spec.shared_activation)));
  if (spec.has_shared_activation && spec.shared_activation.gated != spec.activation.gated) {
    return Invalid("the routed and the shared experts must both have a gate, or neither");
  }
  if ((spec.latent_norm.enabled || spec.sum_norm.enabled) && spec.latent_size == 0) {
    return Invalid("a latent norm needs a latent size");
  }
  if (spec.shared_gated && spec.shared_width == 0) {
    return Invalid("a gated shared expert needs a width above 0");
  }
  for (const Norm& norm :
       {spec.router.input_norm, spec.latent_norm, spec.output_norm, spec.sum_norm}) {
    if (norm.has_gain && !norm.enabled) return Invalid("a norm's gain needs the norm");
    if (norm.enabled && !(norm.epsilon > 0)) {
      return Invalid("a norm's epsilon must be above 0, got ", norm.epsilon);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Validate(const LayerSpec& spec) {
  absl::Status status = CheckRange("the hidden size", spec.hidden_size, 1, kMaxHiddenSize);
  status.Update(CheckRange("the latent size", spec.latent_size, 0, kMaxHiddenSize));
  status.Update(CheckRange("the expert width", spec.expert_width, 1, kMaxExpertWidth));
  status.Update(CheckRange("the shared expert's width", spec.shared_width, 0, kMaxExpertWidth));
  status.Update(CheckRange("the number of experts", spec.num_experts, 1, kMaxExperts));
  status.Update(CheckRange("the number of experts per token", spec.top_k, 1,
                           std::min(kMaxTopK, spec.num_experts)));
  EXPERTD_RETURN_IF_ERROR(status);
  EXPERTD_RETURN_IF_ERROR(CheckGroups(spec));
  EXPERTD_RETURN_IF_ERROR(CheckRouter(spec.router));
  return CheckOptions(spec);
}

}  // namespace expertd
