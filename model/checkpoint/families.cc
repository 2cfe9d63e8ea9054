#include "model/checkpoint/families.h"

#include <algorithm>
#include <array>
#include <climits>
#include <cmath>
#include <limits>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "model/checkpoint/moe_layers.h"
#include "model/checkpoint/options.h"

namespace expertd {
namespace {

// What transformers assumes for absent keys. With 0 the key is required.
struct Sizes {
  int layers;
  int hidden_size;
  int expert_width;
  int num_experts;
  int top_k;
};

// The keys that give the number of experts. Where a config has several, the first counts.
using CountKeys = std::array<const char*, 3>;

// Reads one part of a block's options, once the sizes are known.
using Part = void (*)(Config& config, Architecture& model);

struct Family {
  const char* model_type;
  Sizes defaults;
  const char* width_key;
  CountKeys count_keys;
  LayerRule layers;
  std::array<Part, 3> parts;
  const char* block = "mlp.";
  Stacking stacking = Stacking::kRows;
  const char* top_k_key = "num_experts_per_tok";
};

void ReadFunction(Config& config, const char* key, Function fallback, LayerSpec& spec) {
  std::map<std::string, Function> functions = ActivationFunctions();
  // transformers' other implementations of the same two functions.
  functions.insert({{"gelu_python", Function::kGeluErf},
                    {"gelu_accurate", Function::kGeluTanh},
                    {"gelu_fast", Function::kGeluTanh},
                    {"gelu_python_tanh", Function::kGeluTanh}});
  spec.activation.function = config.Choose(key, fallback, functions);
}

// An epsilon of 0 becomes the smallest float, which changes only a row of zeros.
Norm NormWithGain(Config& config, const char* key, float fallback, float gain_center) {
  const float epsilon = config.Get(key, fallback);
  return {.enabled = true,
          .epsilon = epsilon == 0 ? std::numeric_limits<float>::min() : epsilon,
          .has_gain = true,
          .gain_center = gain_center};
}

void HiddenAct(Config& config, Architecture& model) {
  ReadFunction(config, "hidden_act", Function::kSilu, model.spec);
}

void Renormalized(Config& /*config*/, Architecture& model) { model.spec.router.renormalize = true; }

template <bool kDefault>
void NormTopK(Config& config, Architecture& model) {
  model.spec.router.renormalize = config.Get("norm_topk_prob", kDefault);
}

template <int kDefault>
void GatedShared(Config& config, Architecture& model) {
  LayerSpec& spec = model.spec;
  spec.shared_width = config.Get("shared_expert_intermediate_size", kDefault);
  spec.shared_gated = spec.shared_width > 0;
  if (!spec.shared_gated) model.idle_roles = {Role::kSharedWeight};
}

template <int kDefault>
void CountedShared(Config& config, Architecture& model) {
  const std::int64_t count = config.Get("n_shared_experts", kDefault);
  const std::int64_t width = count * model.spec.expert_width;
  model.spec.shared_width = static_cast<int>(std::min<std::int64_t>(width, INT_MAX));
}

void GraniteShared(Config& config, Architecture& model) {
  const char* key = "shared_intermediate_size";
  model.spec.shared_width = config.Get(key, 0);
  if (config.Has(key) && model.spec.shared_width == 0) {
    model.idle_roles = {Role::kSharedUp, Role::kSharedDown};
  }
}

void BiasedSigmoid(Config& config, Architecture& model) {
  config.Expect("scoring_func", "sigmoid");
  model.spec.router.scoring = Scoring::kSigmoid;
  model.spec.router.has_selection_bias = true;
}

void DeepSeekV2Router(Config& config, Architecture& model) {
  RouterSpec& router = model.spec.router;
  config.Expect("scoring_func", "softmax");
  config.Expect("mlp_bias", false);
  // transformers never normalises, but the code that comes with DeepSeek's checkpoints would.
  if (config.Has("auto_map")) config.Expect("norm_topk_prob", false);
  router.scale = config.Get("routed_scaling_factor", 1.0F);
  if (config.Choose("topk_method", false, {{"greedy", false}, {"group_limited_greedy", true}})) {
    router.groups = config.Get("n_group", 0);
    router.kept_groups = config.Get("topk_group", 0);
  }
}

template <int kGroups, int kKeptGroups, int kScaleTenths>
void DeepSeekV3Router(Config& config, Architecture& model) {
  RouterSpec& router = model.spec.router;
  BiasedSigmoid(config, model);
  // Only these two allow a null, which Python takes for false.
  const bool nullable = model.family == "deepseek_v3" || model.family == "kimi_k2";
  if (!nullable || !config.IsNull("norm_topk_prob")) NormTopK<true>(config, model);
  config.Expect("topk_method", "noaux_tc");
  router.groups = config.Get("n_group", kGroups);
  router.kept_groups = config.Get("topk_group", kKeptGroups);
  router.group_score = GroupScore::kTopTwoSum;
  router.epsilon = 1e-20F;
  router.scale = config.Get("routed_scaling_factor", kScaleTenths / 10.0F);
}

void GptOss(Config& config, Architecture& model) {
  LayerSpec& spec = model.spec;
  spec.activation = kClampedSwiglu;
  spec.activation.limit = config.GetLimit("swiglu_limit", kClampedSwiglu.limit);
  spec.activation.alpha = config.Get("swiglu_alpha", kClampedSwiglu.alpha);
  spec.router.has_bias = true;
  spec.has_biases = true;
}

void Llama4(Config& /*config*/, Architecture& model) {
  LayerSpec& spec = model.spec;
  spec.router.scoring = Scoring::kSigmoid;
  spec.weight_on_input = true;
  spec.shared_width = spec.expert_width;
}

void Lfm2(Config& config, Architecture& model) {
  RouterSpec& router = model.spec.router;
  router.scoring = Scoring::kSigmoid;
  router.has_selection_bias = config.Get("use_expert_bias", true);
  if (!router.has_selection_bias) model.idle_roles = {Role::kSelectionBias};
  router.epsilon = 1e-6F;
  router.scale = config.Get("routed_scaling_factor", 1.0F);
}

void Gemma4(Config& config, Architecture& model) {
  LayerSpec& spec = model.spec;
  ReadFunction(config, "hidden_activation", Function::kGeluTanh, spec);
  spec.router.separate_input = true;
  spec.router.has_expert_scales = true;
  spec.router.input_norm = NormWithGain(config, "rms_norm_eps", 1e-6F, /*gain_center=*/0);
  spec.router.logit_scale = 1 / std::sqrt(static_cast<float>(spec.hidden_size));
}

void Nemotron(Config& config, Architecture& model) {
  LayerSpec& spec = model.spec;
  config.Expect("mlp_bias", false);
  ReadFunction(config, "mlp_hidden_act", Function::kReluSquared, spec);
  spec.activation.gated = false;
  spec.latent_size = config.GetNullable("moe_latent_size", 0);
  spec.shared_width = config.Get("moe_shared_expert_intermediate_size", 7688);
  if (spec.shared_width == 0) spec.shared_width = config.Get("intermediate_size", 21504);
}

void MuseSpark(Config& config, Architecture& model) {
  LayerSpec& spec = model.spec;
  spec.router.logit_scale = config.Get("output_multiplier", 0.1767766952966369F);
  spec.router.renormalize = true;
  spec.router.epsilon = 1e-15F;
  spec.router.scale = config.Get("routed_scaling_factor", 1.0F);
  spec.latent_size = config.Get("moe_hidden_size", 4096);
  spec.latent_norm = NormWithGain(config, "rms_norm_eps", 1e-5F, /*gain_center=*/1);
  spec.output_norm = NormWithGain(config, "post_norm_eps", 1e-8F, /*gain_center=*/1);
  spec.gain_before_output_norm = true;
}

void Custom(Config& config, Architecture& model) {
  const auto listed = config.Get("moe_layers", std::vector<int>());
  if (!listed.empty() && std::ranges::max(listed) > model.layers.back()) {
    config.Refuse("moe_layers", "a list of layers below num_hidden_layers");
  }
  ReadOptions(config, model.spec);
}

template <std::int64_t kDefault>
std::vector<int> FirstKDense(Config& config, int count) {
  return LayersFrom(config, count, config.Get("first_k_dense_replace", kDefault));
}

template <std::int64_t kDefault>
std::vector<int> TypesOrFirstK(Config& config, int count) {
  return SparseTypes(config, count, config.Get("first_k_dense_replace", kDefault));
}

template <int kDense>
std::vector<int> TypesOrFixed(Config& config, int count) {
  return SparseTypes(config, count, kDense);
}

std::vector<int> NumDense(Config& config, int count) {
  return LayersFrom(config, count, config.Get("num_dense_layers", std::int64_t{2}));
}

std::vector<int> IfEnabled(Config& config, int count) {
  return config.Get("enable_moe_block", false) ? EveryLayer(config, count) : std::vector<int>();
}

constexpr const char* kWidth = "intermediate_size";
constexpr const char* kMoeWidth = "moe_intermediate_size";
// A family's own keys come first, in the order in which they override each other in transformers.
// The others can only help, since the router's shape must confirm the number.
constexpr CountKeys kNum = {"num_experts", "num_local_experts", "n_routed_experts"};
constexpr CountKeys kNumRouted = {"num_experts", "n_routed_experts", "num_local_experts"};
constexpr CountKeys kLocal = {"num_local_experts", "num_experts", "n_routed_experts"};
constexpr CountKeys kLocalRouted = {"num_local_experts", "n_routed_experts", "num_experts"};
constexpr const char* kSparseMoe = "block_sparse_moe.";
constexpr std::array<Part, 3> kDeepSeekV3 = {HiddenAct, DeepSeekV3Router<8, 4, 25>,
                                             CountedShared<1>};

// clang-format off
constexpr auto kFamilies = std::to_array<Family>({
  {"deepseek_v2", {32, 4096, 1407, 64, 0}, kMoeWidth, kNumRouted, FirstKDense<0>,
   {HiddenAct, DeepSeekV2Router, CountedShared<2>}},
  {"deepseek_v3", {61, 7168, 2048, 256, 8}, kMoeWidth, kLocalRouted, FirstKDense<3>, kDeepSeekV3},
  {"deepseek_v32", {61, 7168, 2048, 256, 8}, kMoeWidth, kLocal, TypesOrFirstK<3>, kDeepSeekV3},
  {"expertd", {1, 0, 0, 0, 0}, kMoeWidth, kNum, ListedLayers, {Custom}},
  {"gemma4", {30, 2304, 0, 0, 0}, kMoeWidth, kNum, IfEnabled, {Gemma4, Renormalized},
   "", Stacking::kRows, "top_k_experts"},
  {"glm4_moe", {46, 4096, 1408, 128, 8}, kMoeWidth, kLocalRouted, FirstKDense<1>,
   {HiddenAct, DeepSeekV3Router<1, 1, 10>, CountedShared<1>}},
  {"glm4_moe_lite", {47, 2048, 1536, 64, 4}, kMoeWidth, kLocalRouted, TypesOrFixed<1>,
   {HiddenAct, DeepSeekV3Router<1, 1, 18>, CountedShared<1>}},
  {"glm_moe_dsa", {78, 6144, 2048, 256, 8}, kMoeWidth, kLocal, TypesOrFirstK<3>,
   {HiddenAct, DeepSeekV3Router<1, 1, 25>, CountedShared<1>}},
  {"gpt_oss", {36, 2880, 2880, 128, 4}, kWidth, kNum, EveryLayer, {GptOss, Renormalized},
   "mlp.", Stacking::kInterleaved},
  {"granitemoe", {32, 4096, 11008, 8, 2}, kWidth, kLocal, EveryLayer, {HiddenAct, Renormalized},
   kSparseMoe},
  {"granitemoeshared", {32, 4096, 11008, 8, 2}, kWidth, kLocal, EveryLayer,
   {HiddenAct, Renormalized, GraniteShared}, kSparseMoe},
  {"kimi_k2", {61, 7168, 2048, 256, 8}, kMoeWidth, kLocalRouted, FirstKDense<3>, kDeepSeekV3},
  {"lfm2_moe", {32, 2048, 1792, 32, 4}, kMoeWidth, kNum, NumDense, {Lfm2, NormTopK<true>},
   "feed_forward."},
  {"llama4", {48, 5120, 8192, 16, 1}, kWidth, kLocal, ListedLayers, {HiddenAct, Llama4},
   "feed_forward.", Stacking::kColumns},
  {"minimax_m2", {62, 3072, 1536, 256, 8}, kWidth, kNum, EveryLayer,
   {HiddenAct, BiasedSigmoid, Renormalized}, kSparseMoe},
  {"mixtral", {32, 4096, 14336, 8, 2}, kWidth, kNum, EveryLayer,
   {HiddenAct, Renormalized}, kSparseMoe},
  {"muse_spark", {62, 8192, 4096, 256, 8}, kMoeWidth, kLocal, TypesOrFixed<0>,
   {HiddenAct, BiasedSigmoid, MuseSpark}},
  {"nemotron_h", {0, 4096, 7688, 8, 2}, kMoeWidth, kLocalRouted, HybridPattern,
   {Nemotron, DeepSeekV3Router<1, 1, 10>}, "mixer."},
  {"olmoe", {16, 2048, 2048, 64, 8}, kWidth, kLocal, EveryLayer, {HiddenAct, NormTopK<false>}},
  {"qwen2_moe", {24, 2048, 1408, 60, 4}, kMoeWidth, kNum, SparseStep,
   {HiddenAct, NormTopK<false>, GatedShared<5632>}},
  {"qwen3_5_moe", {40, 2048, 512, 256, 8}, kMoeWidth, kNum, EveryLayer,
   {HiddenAct, Renormalized, GatedShared<512>}},
  {"qwen3_moe", {24, 2048, 768, 128, 8}, kMoeWidth, kLocal, SparseStep,
   {HiddenAct, NormTopK<false>}},
  {"qwen3_next", {48, 2048, 512, 512, 10}, kMoeWidth, kNum, SparseStep,
   {HiddenAct, NormTopK<true>, GatedShared<512>}},
  {"qwen3_vl_moe", {24, 2048, 1408, 60, 4}, kMoeWidth, kLocal, SparseStep,
   {HiddenAct, Renormalized},
   "mlp.", Stacking::kColumns},
});
// clang-format on

constexpr std::array kMultimodal = {"gemma4", "llama4", "muse_spark", "qwen3_5_moe",
                                    "qwen3_vl_moe"};

const Family* FindFamily(const std::string& model_type) {
  const std::string name(absl::StripSuffix(model_type, "_text"));
  const auto* family = std::ranges::find(kFamilies, name, &Family::model_type);
  return family == kFamilies.end() ? nullptr : family;
}

LayerSpec ReadSizes(const Family& family, Config& config) {
  const auto size = [&](const char* key, int fallback) {
    const int value = config.Get(key, fallback);
    if (value == 0) config.Require(key);
    return value;
  };
  const auto is_given = [&](const char* key) { return config.Has(key); };
  const auto* count_key = std::ranges::find_if(family.count_keys, is_given);
  if (count_key == family.count_keys.end()) count_key = family.count_keys.begin();
  const Sizes& defaults = family.defaults;
  return {.hidden_size = size("hidden_size", defaults.hidden_size),
          .expert_width = size(family.width_key, defaults.expert_width),
          .num_experts = size(*count_key, defaults.num_experts),
          .top_k = size(family.top_k_key, defaults.top_k)};
}

}  // namespace

nlohmann::json TextConfigOf(const nlohmann::json& whole) {
  Config config(whole);
  const std::string outer_type = config.Get("model_type", "");
  nlohmann::json text = config.Get("text_config", whole);
  // A multimodal family has one kind of text model, whatever its text_config says.
  if (std::ranges::contains(kMultimodal, outer_type)) {
    text["model_type"] = outer_type;
    return text;
  }
  if (FindFamily(outer_type) != nullptr) return whole;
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
                   absl::StrJoin(kFamilies, ", ", append_name));
  }
  Architecture model = {
      .family = family->model_type, .block = family->block, .stacking = family->stacking};
  if (model.family != "expertd") config.RefuseNulls();
  model.layers = family->layers(config, family->defaults.layers);
  EXPERTD_RETURN_IF_ERROR(config.status());
  if (model.layers.empty()) return Invalid("the model has no MoE layers");
  model.spec = ReadSizes(*family, config);
  for (const Part part : family->parts) {
    if (part != nullptr) part(config, model);
  }
  config.RefuseLayerOverrides();
  EXPERTD_RETURN_IF_ERROR(config.status());
  EXPERTD_RETURN_IF_ERROR(Validate(model.spec));
  return model;
}

}  // namespace expertd
