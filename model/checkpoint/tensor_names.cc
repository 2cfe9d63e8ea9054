#include "model/checkpoint/tensor_names.h"

namespace expertd {

std::vector<TensorName> NamesOf(Role role) {
  constexpr TensorName kGateUp = {"experts.gate_up_proj", true};
  // llm-compressor's repack_moe() makes a module of each stacked tensor.
  constexpr TensorName kRepackedGateUp = {"experts.gate_up_proj.weight", true, true};
  constexpr TensorName kGateUpBias = {"experts.gate_up_proj_bias", true};
  constexpr TensorName kInklingIn = {
      .pattern = "experts.w13_weight", .fused = true, .interleaved = true};
  constexpr TensorName kGraniteIn = {"input_linear.weight", true};
  constexpr TensorName kGraniteSharedIn = {"shared_mlp.input_linear.weight", true};
  constexpr TensorName kGraniteSharedOut = {"shared_mlp.output_linear.weight"};
  constexpr TensorName kSharedGateUp = {"shared_experts.gate_up_proj.weight", true};
  switch (role) {
    case Role::kGate:
      return {{"experts.$0.gate_proj.weight"},
              {"experts.$0.w1.weight"},
              kGateUp,
              kRepackedGateUp,
              kGraniteIn,
              kInklingIn,
              {"experts.gate_proj"}};
    case Role::kUp:
      return {{"experts.$0.up_proj.weight"},
              {"experts.$0.w3.weight"},
              kGateUp,
              kRepackedGateUp,
              kGraniteIn,
              kInklingIn,
              {"experts.up_proj"},
              {"experts.up_proj.weight"}};
    case Role::kDown:
      return {{"experts.$0.down_proj.weight"}, {"experts.$0.w2.weight"}, {"experts.down_proj"},
              {"experts.down_proj.weight"},    {"output_linear.weight"}, {"experts.w2_weight"}};
    case Role::kGateBias:
      return {{"experts.$0.gate_proj.bias"}, kGateUpBias};
    case Role::kUpBias:
      return {{"experts.$0.up_proj.bias"}, kGateUpBias};
    case Role::kDownBias:
      return {{"experts.$0.down_proj.bias"}, {"experts.down_proj_bias"}};
    case Role::kSharedGate:
      return {{"shared_expert.gate_proj.weight"},
              {"shared_experts.gate_proj.weight"},
              {"shared_experts.w1.weight"},
              kSharedGateUp,
              kGraniteSharedIn};
    case Role::kSharedUp:
      return {{"shared_expert.up_proj.weight"},
              {"shared_experts.up_proj.weight"},
              {"shared_experts.w3.weight"},
              kSharedGateUp,
              kGraniteSharedIn};
    case Role::kSharedDown:
      return {{"shared_expert.down_proj.weight"},
              {"shared_experts.down_proj.weight"},
              {"shared_experts.w2.weight"},
              kGraniteSharedOut};
    case Role::kLatentIn:
      return {{"pre_expert_proj.weight"},
              {"fc1_latent_proj.weight"},
              {"routed_expert_down_proj.weight"}};
    case Role::kLatentOut:
      return {{"post_expert_proj.weight"},
              {"fc2_latent_proj.weight"},
              {"routed_expert_up_proj.weight"}};
    case Role::kRouter:
      return {{"gate.weight"},        {"router.weight"},      {"router.layer.weight"},
              {"router.proj.weight"}, {"router.gate.weight"}, {"gate.wg.weight"}};
    case Role::kRouterGain:
      return {{"router.scale"}};
    case Role::kRouterBias:
      return {{"gate.bias"}, {"router.bias"}};
    case Role::kSelectionBias:
      return {{"gate.e_score_correction_bias"}, {"e_score_correction_bias"}, {"expert_bias"}};
    case Role::kExpertScales:
      return {{"router.per_expert_scale"}};
    case Role::kSharedWeight:
      return {{"shared_expert_gate.weight"}};
    case Role::kLatentGain:
      return {{"pre_expert_norm.weight"}};
    case Role::kOutputGain:
      return {{"experts.post_expert_norm.weight"}};
    case Role::kSumGain:
      return {{"routed_expert_norm.weight"}};
  }
  return {};
}

}  // namespace expertd
