#include "model/checkpoint/quantization.h"

#include <algorithm>
#include <set>

#include "base/status.h"

namespace expertd {
namespace {

using Json = nlohmann::json;

constexpr int kMaxBlockSide = 1 << 20;
constexpr const char* kPruningKey = "moe_sparsity_config";

void AddBlock(Config& config, const char* key, const std::vector<int>& sides,
              Quantization& quantization) {
  const auto is_side = [](int side) { return side >= 1 && side <= kMaxBlockSide; };
  if (sides.size() != 2 || !std::ranges::all_of(sides, is_side)) {
    config.Refuse(key, "the size of a block, with no side of 0");
    return;
  }
  const MatrixShape block = {sides[0], sides[1]};
  if (!std::ranges::contains(quantization.blocks, block)) quantization.blocks.push_back(block);
}

void ReadBlock(Config& config, const char* key, Quantization& quantization) {
  if (config.Has(key)) AddBlock(config, key, config.Get(key, std::vector<int>()), quantization);
}

absl::Status ReadGroup(Config group, Quantization& quantization) {
  Config weights(group.Get("weights", Json::object()));
  ReadBlock(weights, "block_structure", quantization);
  if (weights.Get("strategy", "") == "group") {
    AddBlock(weights, "group_size", {1, weights.Get("group_size", 0)}, quantization);
  }
  return weights.status();
}

// compressed-tensors' transforms are rotations. Some are folded into the stored weights, and some
// act within attention. Those of a module's input or output would have to be run here.
absl::Status CheckTransforms(Config transforms) {
  for (const Json& scheme : transforms.Get("config_groups", Json::object())) {
    if (!scheme.is_object()) return Invalid("expected an object for each of config_groups");
    for (const Json& step : scheme.value("apply", Json::array())) {
      const std::string location = Config(step).Get("location", "");
      if (location.starts_with("weight_") || location == "k_cache" || location == "q_attn") {
        continue;
      }
      return Invalid("a transform at the location '", location, "' is not supported");
    }
  }
  return transforms.status();
}

}  // namespace

absl::StatusOr<Quantization> ReadQuantization(Config config) {
  Quantization quantization = {
      .declared = !config.Keys().empty(),
      .method = config.Get("quant_method", ""),
      .decompressed = config.Get("quantization_status", "") == "decompressed"};
  // These round plain weights as the model runs, or as it loads.
  for (const char* method : {"bitnet", "fp_quant"}) {
    if (quantization.method != method) continue;
    return Invalid("the quant_method '", method, "' is not supported");
  }
  const Config transforms(config.Get("transform_config", Json::object()));
  EXPERTD_RETURN_IF_ERROR(About("transform_config", CheckTransforms(transforms)));

  ReadBlock(config, "weight_block_size", quantization);
  for (const Json& group : config.Get("config_groups", Json::object())) {
    EXPERTD_RETURN_IF_ERROR(ReadGroup(Config(group), quantization));
  }
  EXPERTD_RETURN_IF_ERROR(config.status());
  return quantization;
}

absl::Status ReadExpertPruning(Config config, Architecture& architecture) {
  const Json fields = config.Get(kPruningKey, Json::object());
  if (fields.empty()) return config.status();
  Config pruning(fields);
  pruning.Expect("method", "prune");
  const Json counts = fields.value("num_experts", Json());
  if (!counts.is_array()) pruning.Refuse("num_experts", "a list");
  EXPERTD_RETURN_IF_ERROR(About(kPruningKey, pruning.status()));

  LayerSpec& spec = architecture.spec;
  std::set<int> kept;
  for (const std::size_t layer : architecture.layers) {
    // A layer that was not pruned has a null.
    Config entry(Json{{"num_experts", layer < counts.size() ? counts[layer] : Json()}});
    kept.insert(entry.Get("num_experts", spec.num_experts));
    EXPERTD_RETURN_IF_ERROR(About(kPruningKey, entry.status()));
  }
  if (kept.size() > 1) {
    return Invalid(kPruningKey, ": all MoE layers must keep the same number of experts, got ",
                   absl::StrJoin(kept, ", "));
  }
  spec.num_experts = *kept.begin();
  return About(kPruningKey, Validate(spec));
}

}  // namespace expertd
