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

absl::Status CheckOptions(const LayerSpec& spec) {
  if (spec.activation.clamps() && !(spec.activation.gated && spec.activation.limit > 0)) {
    return Invalid("a clamped activation needs a gate, and a swiglu_limit above 0");
  }
  if (!spec.activation.clamps() && (spec.activation.limit != 0 || spec.activation.alpha != 1 ||
                                    spec.activation.up_offset != 0)) {
    return Invalid("swiglu_limit, swiglu_alpha and swiglu_up_offset need a clamped activation");
  }
  if (spec.latent_norm.enabled && spec.latent_size == 0) {
    return Invalid("a latent norm needs a latent size");
  }
  if (spec.shared_gated && spec.shared_width == 0) {
    return Invalid("a gated shared expert needs a width above 0");
  }
  for (const Norm& norm : {spec.router.input_norm, spec.latent_norm, spec.output_norm}) {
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
  return CheckOptions(spec);
}

}  // namespace expertd
