#include "server/checkpoint/families.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_join.h"
#include "base/status.h"

namespace expertd {
namespace {

constexpr int kMaxLayers = 4096;

constexpr TensorNames kProj = {"mlp.", "gate.weight", "experts.$0.gate_proj.weight",
                               "experts.$0.up_proj.weight", "experts.$0.down_proj.weight"};
constexpr TensorNames kW123 = {"block_sparse_moe.", "gate.weight", "experts.$0.w1.weight",
                               "experts.$0.w3.weight", "experts.$0.w2.weight"};
constexpr TensorNames kGranite = {"block_sparse_moe.", "router.layer.weight", "input_linear.weight",
                                  "input_linear.weight", "output_linear.weight"};

// The names that transformers 5 uses in memory, which a saved state dict keeps.
constexpr TensorNames Stacked(const char* block, const char* router) {
  return {block, router, "experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj"};
}

struct Family {
  const char* model_type;
  const char* width_key = "intermediate_size";
  const char* renormalize_key = nullptr;  // Null if the family has no choice.
  bool has_dense_layers = false;          // By `mlp_only_layers` and `decoder_sparse_step`.
  // What transformers assumes for absent keys.
  int num_layers;
  LayerSpec defaults;
  std::array<TensorNames, 2> namings;
};

constexpr std::array<Family, 4> kFamilies = {{
    {.model_type = "granitemoe",
     .num_layers = 32,
     .defaults = {.hidden_size = 4096,
                  .expert_width = 11008,
                  .num_experts = 8,
                  .top_k = 2,
                  .renormalize = true},
     .namings = {kGranite, Stacked("block_sparse_moe.", "router.weight")}},
    {.model_type = "mixtral",
     .num_layers = 32,
     .defaults = {.hidden_size = 4096,
                  .expert_width = 14336,
                  .num_experts = 8,
                  .top_k = 2,
                  .renormalize = true},
     .namings = {kW123, Stacked("mlp.", "gate.weight")}},
    {.model_type = "olmoe",
     .renormalize_key = "norm_topk_prob",
     .num_layers = 16,
     .defaults = {.hidden_size = 2048, .expert_width = 2048, .num_experts = 64, .top_k = 8},
     .namings = {kProj, Stacked("mlp.", "gate.weight")}},
    {.model_type = "qwen3_moe",
     .width_key = "moe_intermediate_size",
     .renormalize_key = "norm_topk_prob",
     .has_dense_layers = true,
     .num_layers = 24,
     .defaults = {.hidden_size = 2048, .expert_width = 768, .num_experts = 128, .top_k = 8},
     .namings = {kProj, Stacked("mlp.", "gate.weight")}},
}};

absl::StatusOr<Family> FindFamily(const std::string& model_type) {
  const auto* family = std::ranges::find(kFamilies, model_type, &Family::model_type);
  if (family != kFamilies.end()) return *family;
  const auto append_name = [](std::string* out, const Family& f) { out->append(f.model_type); };
  return Invalid("the model_type '", model_type, "' is not supported; the families served are ",
                 absl::StrJoin(kFamilies, ", ", append_name));
}

LayerSpec ReadSpec(const Family& family, Config& config) {
  LayerSpec spec = family.defaults;
  spec.hidden_size = config.Integer("hidden_size", spec.hidden_size);
  spec.expert_width = config.Integer(family.width_key, spec.expert_width);
  spec.num_experts =
      config.Integer({"num_local_experts", "num_experts", "n_routed_experts"}, spec.num_experts);
  spec.top_k = config.Integer("num_experts_per_tok", spec.top_k);
  if (family.renormalize_key != nullptr) {
    spec.renormalize = config.Flag(family.renormalize_key, spec.renormalize);
  }
  return spec;
}

absl::StatusOr<std::vector<int>> ReadMoeLayers(const Family& family, Config& config) {
  const int count = config.Integer("num_hidden_layers", family.num_layers);
  if (count > kMaxLayers)
    return Invalid("num_hidden_layers must be at most ", kMaxLayers, ", got ", count);
  const int step = family.has_dense_layers ? config.Integer("decoder_sparse_step", 1) : 1;
  if (step == 0) return Invalid("decoder_sparse_step must be at least 1");
  const auto dense =
      family.has_dense_layers ? config.Integers("mlp_only_layers") : std::vector<int>();
  std::vector<int> layers;
  for (int layer = 0; layer < count; ++layer) {
    if ((layer + 1) % step == 0 && std::ranges::count(dense, layer) == 0) layers.push_back(layer);
  }
  if (layers.empty()) return Invalid("the model has no MoE layers");
  return layers;
}

}  // namespace

absl::StatusOr<Architecture> ReadArchitecture(Config& config) {
  const std::string model_type = config.Text("model_type", "");
  EXPERTD_RETURN_IF_ERROR(config.status());
  EXPERTD_ASSIGN_OR_RETURN(const Family family, FindFamily(model_type));
  if (config.Has("quantization_config")) {
    return Invalid("quantization_config is not supported: weights must be BF16, F16 or F32");
  }
  if (const std::string act = config.Text("hidden_act", "silu"); act != "silu" && act != "swish") {
    return Invalid("the hidden_act '", act, "' is not supported; it must be silu");
  }
  Architecture architecture = {.family = model_type,
                               .spec = ReadSpec(family, config),
                               .namings = {family.namings.begin(), family.namings.end()}};
  EXPERTD_ASSIGN_OR_RETURN(architecture.layers, ReadMoeLayers(family, config));
  EXPERTD_RETURN_IF_ERROR(config.status());
  EXPERTD_RETURN_IF_ERROR(Validate(architecture.spec));
  return architecture;
}

}  // namespace expertd
