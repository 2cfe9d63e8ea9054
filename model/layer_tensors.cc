#include "model/layer_tensors.h"

namespace expertd {

MatrixShape ShapeOf(const LayerSpec& spec, Role role) {
  const int h = spec.hidden_size;
  const int d = spec.routed_size();
  const int i = spec.expert_width;
  const int s = spec.shared_width;
  const int e = spec.num_experts;
  const bool gated = spec.activation.gated;
  const auto when = [](bool present, int outputs, int inputs = 1) {
    return present ? MatrixShape{outputs, inputs} : MatrixShape{};
  };
  // clang-format off
  switch (role) {
    case Role::kGate:          return when(gated, i, d);
    case Role::kUp:            return {i, d};
    case Role::kDown:          return {d, i};
    case Role::kGateBias:      return when(spec.has_biases && gated, i);
    case Role::kUpBias:        return when(spec.has_biases, i);
    case Role::kDownBias:      return when(spec.has_biases, d);
    case Role::kSharedGate:    return when(s > 0 && gated, s, h);
    case Role::kSharedUp:      return when(s > 0, s, h);
    case Role::kSharedDown:    return when(s > 0, h, s);
    case Role::kLatentIn:      return when(spec.latent_size > 0, d, h);
    case Role::kLatentOut:     return when(spec.latent_size > 0, h, d);
    case Role::kRouter:        return {e, h};
    case Role::kRouterGain:    return when(spec.router.input_norm.has_gain, h);
    case Role::kRouterBias:    return when(spec.router.has_bias, e);
    case Role::kSelectionBias: return when(spec.router.has_selection_bias, e);
    case Role::kExpertScales:  return when(spec.router.has_expert_scales, e);
    case Role::kSharedWeight:  return when(spec.shared_gated, 1, h);
    case Role::kLatentGain:    return when(spec.latent_norm.has_gain, d);
    case Role::kOutputGain:    return when(spec.output_norm.has_gain, d);
    case Role::kSumGain:       return when(spec.sum_norm.has_gain, d);
  }
  // clang-format on
  return {};
}

std::vector<MatrixId> MatricesOf(const LayerSpec& spec, int layer) {
  std::vector<MatrixId> ids;
  for (int number = 0; number < kNumRoles; ++number) {
    const auto role = static_cast<Role>(number);
    if (ShapeOf(spec, role).elements() == 0) continue;
    if (role == Role::kRouter && spec.router.at_caller) continue;
    for (int expert = 0; expert < (IsPerExpert(role) ? spec.num_experts : 1); ++expert) {
      ids.push_back({layer, role, expert});
    }
  }
  return ids;
}

GemmSpec SpecOf(const LayerSpec& spec, Gemm gemm) {
  static const PerGemm<std::vector<Factor>> possible = {{{
      {{Role::kGate, Role::kGateBias}, {Role::kUp, Role::kUpBias}},
      {{Role::kDown, Role::kDownBias}},
      {{Role::kSharedGate}, {Role::kSharedUp}},
      {{Role::kSharedDown}},
      {{Role::kLatentIn}},
      {{Role::kLatentOut}},
  }}};
  GemmSpec result = {.shape = ShapeOf(spec, possible[gemm].back().weights)};
  for (Factor factor : possible[gemm]) {
    if (!spec.has_biases) factor.bias.reset();
    if (ShapeOf(spec, factor.weights).elements() > 0) result.factors.push_back(factor);
  }
  return result;
}

}  // namespace expertd
