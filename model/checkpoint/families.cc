#include "model/checkpoint/families.h"

#include <algorithm>
#include <ranges>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "model/checkpoint/families/family.h"

namespace expertd {
namespace {

const Family* FindFamily(const std::string& model_type) {
  static const std::map<std::string, std::string> other_names = {
      {"inkling_mm_model", "inkling"},
      {"qwen3_omni_moe_thinker", "qwen3_omni_moe"},
      {"step3p5", "step3p7"}};
  std::string name(absl::StripSuffix(model_type, "_text"));
  if (other_names.contains(name)) name = other_names.at(name);
  const auto family = std::ranges::find(Families(), name, &Family::model_type);
  return family == Families().end() ? nullptr : &*family;
}

LayerSpec ReadSizes(const Family& family, Config& config) {
  const auto size = [&](const char* key, int fallback) {
    const int value = config.Get(key, fallback);
    if (value == 0) config.Require(key);
    return value;
  };
  const DefaultSizes& defaults = family.defaults;
  return {.hidden_size = size("hidden_size", defaults.hidden_size),
          .expert_width = size(config.FirstOf(family.width_keys).c_str(), defaults.expert_width),
          .num_experts = size(config.FirstOf(family.count_keys).c_str(), defaults.num_experts),
          .top_k = size("num_experts_per_tok", defaults.top_k)};
}

}  // namespace

nlohmann::json TextConfigOf(const nlohmann::json& whole) {
  Config config(whole);
  const std::string outer_type = config.Get("model_type", "");
  if (const Family* family = FindFamily(outer_type)) {
    if (family->naming.text_config == nullptr) return whole;
    nlohmann::json text = family->naming.text_config(whole);
    // A multimodal family has one kind of text model, whatever its text_config says.
    text["model_type"] = outer_type;
    return text;
  }
  nlohmann::json text = config.Get("text_config", whole);
  if (outer_type == "kimi_k25") text.emplace("model_type", "deepseek_v3");
  if (!outer_type.empty()) text.emplace("model_type", outer_type);
  return text;
}

absl::StatusOr<Architecture> ReadArchitecture(Config& config) {
  config.Require("model_type");
  const std::string model_type = config.Get("model_type", "");
  EXPERTD_RETURN_IF_ERROR(config.status());
  const Family* family = FindFamily(model_type);
  if (family == nullptr) {
    const auto append_name = [](std::string* out, const Family& f) { out->append(f.model_type); };
    return Invalid("the model_type '", model_type, "' is not supported; the families served are ",
                   absl::StrJoin(Families(), ", ", append_name));
  }
  const Naming& naming = family->naming;
  Architecture model = {.family = family->model_type,
                        .block = naming.block,
                        .stacking = naming.stacking,
                        .renamings = naming.tensors};
  for (const auto& [usual, own] : naming.keys) config.Redirect(usual, config.FirstOf(own));
  if (model.family != "expertd") config.RefuseNulls();
  model.layers = family->layers(config, family->defaults.layers);
  EXPERTD_RETURN_IF_ERROR(config.status());
  if (model.layers.empty()) return Invalid("the model has no MoE layers");
  model.spec = ReadSizes(*family, config);
  for (const BlockPart part : family->parts) part(config, model);
  config.RefuseLayerOverrides();
  EXPERTD_RETURN_IF_ERROR(config.status());
  EXPERTD_RETURN_IF_ERROR(Validate(model.spec));
  for (const int layer : std::views::keys(model.overrides)) {
    EXPERTD_RETURN_IF_ERROR(About(absl::StrCat("layer ", layer), Validate(model.OwnSpec(layer))));
  }
  return model;
}

}  // namespace expertd
