#include "model/checkpoint/quantization.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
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

// compressed-tensors and ModelOpt have a scheme for each group of modules. This does not work out
// which covers the experts, so it takes only what holds for all with weights of that type.
void ReadSchemes(const Json& groups, Quantization& quantization) {
  std::vector<bool> fp8_activations;
  std::vector<bool> asymmetric;
  const auto is_fp8 = [](Config numbers) {
    return numbers.Get("type", "") == "float" && numbers.Get("num_bits", 0) == 8;
  };
  for (const Json& fields : groups) {
    Config group(fields);
    Config weights(group.Get("weights", Json::object()));
    if (is_fp8(weights)) {
      fp8_activations.push_back(is_fp8(Config(group.Get("input_activations", Json::object()))));
    } else if (weights.Get("type", "") == "int") {
      asymmetric.push_back(!weights.Get("symmetric", true));
    }
  }
  const auto all = [](const std::vector<bool>& flags) {
    return !flags.empty() && !std::ranges::contains(flags, false);
  };
  quantization.fp8_activations = all(fp8_activations);
  quantization.asymmetric = all(asymmetric);
}

bool MethodHasFp8Activations(const std::string& method, Config config) {
  if (method == "modelopt") {
    const std::string algorithm = config.Get("quant_algo", "");
    return algorithm == "FP8" || algorithm == "FP8_PER_CHANNEL_PER_TOKEN";
  }
  return method == "fbgemm_fp8" ||
         (method == "fp8" && config.Get("activation_scheme", "") != "none");
}

absl::StatusOr<QweightLayout> ReadQweightLayout(Config config) {
  using enum QweightLayout;
  const std::string method = config.Get("quant_method", "");
  std::string layout;
  if (method == "gptq") {
    layout = config.Get("checkpoint_format", config.Get("format", "gptq"));
  } else if (method == "awq") {
    // transformers' own configs may give the version as the format.
    layout = absl::AsciiStrToLower(config.Get("version", config.Get("format", "gemm")));
    if (config.Get("backend", "") == "llm-awq") layout = "llm-awq";
  } else if (method == "auto-round") {
    layout = config.Get("packing_format", config.Get("backend", "auto_round:auto_gptq"));
  }
  EXPERTD_RETURN_IF_ERROR(config.status());
  static const std::map<std::pair<std::string, std::string>, QweightLayout> layouts = {
      {{"gptq", "gptq"}, kGptqV1},
      {{"gptq", "gptq_v2"}, kGptqV2},
      {{"awq", "gemm"}, kAwq},
      {{"auto-round", "auto_round:auto_gptq"}, kGptqV1},
      {{"auto-round", "auto_round"}, kGptqV2},
      {{"auto-round", "auto_round:gptqmodel"}, kGptqV2},
      {{"auto-round", "auto_round:auto_awq"}, kAwq}};
  if (const auto found = layouts.find({method, layout}); found != layouts.end())
    return found->second;
  return Invalid("the quant_method '", method, "' with the layout '", layout,
                 "' is not supported; those served are gptq, gptq_v2, AWQ's gemm, and AutoRound's "
                 "uses of them");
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
      .decompressed = config.Get("quantization_status", "") == "decompressed",
      .qweight_layout = ReadQweightLayout(config)};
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
  ReadSchemes(config.Get("config_groups", Json::object()), quantization);
  quantization.fp8_activations |= MethodHasFp8Activations(quantization.method, config);
  // -1 stands for a whole row. These tensors have a row for each group.
  if (quantization.qweight_layout.ok() && config.Get("group_size", std::int64_t{-1}) > 0) {
    AddBlock(config, "group_size", {config.Get("group_size", 0), 1}, quantization);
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
