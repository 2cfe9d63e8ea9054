#include "model/checkpoint/families.h"

#include <algorithm>
#include <array>
#include <climits>
#include <cmath>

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

// Reads one part of a block's options, once the sizes are known.
using Part = void (*)(Config& config, LayerSpec& spec);

struct Family {
  const char* model_type;
  Sizes defaults;
  const char* width_key;
  LayerRule layers;
  std::array<Part, 3> parts;
  const char* block = "mlp.";
  Stacking stacking = Stacking::kRows;
};

void ReadFunction(Config& config, const char* key, Function fallback, LayerSpec& spec) {
  spec.activation.function = config.Choose(key, fallback, ActivationFunctions());
}

void HiddenAct(Config& config, LayerSpec& spec) {
  ReadFunction(config, "hidden_act", Function::kSilu, spec);
}

void Renormalized(Config& /*config*/, LayerSpec& spec) { spec.router.renormalize = true; }

template <bool kDefault>
void NormTopK(Config& config, LayerSpec& spec) {
  spec.router.renormalize = config.Get("norm_topk_prob", kDefault);
}

template <int kDefault>
void GatedShared(Config& config, LayerSpec& spec) {
  spec.shared_width = config.Get("shared_expert_intermediate_size", kDefault);
  spec.shared_gated = spec.shared_width > 0;
}

template <int kDefault>
void CountedShared(Config& config, LayerSpec& spec) {
  const std::int64_t count = config.Get("n_shared_experts", kDefault);
  spec.shared_width = static_cast<int>(std::min<std::int64_t>(count * spec.expert_width, INT_MAX));
}

void GraniteShared(Config& config, LayerSpec& spec) {
  spec.shared_width = config.Get("shared_intermediate_size", 0);
}

void BiasedSigmoid(Config& config, LayerSpec& spec) {
  config.Expect("scoring_func", "sigmoid");
  spec.router.scoring = Scoring::kSigmoid;
  spec.router.has_selection_bias = true;
}

void DeepSeekV2Router(Config& config, LayerSpec& spec) {
  config.Expect("scoring_func", "softmax");
  config.Expect("norm_topk_prob", false);  // transformers and DeepSeek's own code disagree on true.
  config.Expect("mlp_bias", false);
  spec.router.scale = config.Get("routed_scaling_factor", 1.0F);
  if (config.Choose("topk_method", false, {{"greedy", false}, {"group_limited_greedy", true}})) {
    spec.router.groups = config.Get("n_group", 0);
    spec.router.kept_groups = config.Get("topk_group", 0);
  }
}

template <int kGroups, int kKeptGroups, int kScaleTenths>
void DeepSeekV3Router(Config& config, LayerSpec& spec) {
  BiasedSigmoid(config, spec);
  NormTopK<true>(config, spec);
  config.Expect("topk_method", "noaux_tc");
  spec.router.groups = config.Get("n_group", kGroups);
  spec.router.kept_groups = config.Get("topk_group", kKeptGroups);
  spec.router.group_score = GroupScore::kTopTwoSum;
  spec.router.epsilon = 1e-20F;
  spec.router.scale = config.Get("routed_scaling_factor", kScaleTenths / 10.0F);
}

void GptOss(Config& config, LayerSpec& spec) {
  config.Expect("swiglu_limit", 7);
  config.Expect("swiglu_alpha", 1.702);
  spec.activation = kClampedSwiglu;
  spec.router.has_bias = spec.has_biases = true;
}

void Llama4(Config& /*config*/, LayerSpec& spec) {
  spec.router.scoring = Scoring::kSigmoid;
  spec.weight_on_input = true;
  spec.shared_width = spec.expert_width;
}

void Lfm2(Config& config, LayerSpec& spec) {
  spec.router.scoring = Scoring::kSigmoid;
  spec.router.has_selection_bias = config.Get("use_expert_bias", true);
  spec.router.epsilon = 1e-6F;
  spec.router.scale = config.Get("routed_scaling_factor", 1.0F);
}

void Gemma4(Config& config, LayerSpec& spec) {
  ReadFunction(config, "hidden_activation", Function::kGeluTanh, spec);
  spec.router.separate_input = spec.router.has_expert_scales = true;
  spec.router.input_norm = {true, config.Get("rms_norm_eps", 1e-6F), /*has_gain=*/true};
  spec.router.logit_scale = 1 / std::sqrt(static_cast<float>(spec.hidden_size));
}

void Nemotron(Config& config, LayerSpec& spec) {
  config.Expect("mlp_bias", false);
  ReadFunction(config, "mlp_hidden_act", Function::kReluSquared, spec);
  spec.activation.gated = false;
  spec.latent_size = config.Get("moe_latent_size", 0);
  spec.shared_width = config.Get("moe_shared_expert_intermediate_size", 7688);
}

void MuseSpark(Config& config, LayerSpec& spec) {
  config.Expect("num_shared_experts", 0);
  config.Require("moe_hidden_size");
  config.Require("output_multiplier");
  spec.router.logit_scale = config.Get("output_multiplier", 1.0F);
  spec.router.renormalize = true;
  spec.router.epsilon = 1e-15F;
  spec.router.scale = config.Get("routed_scaling_factor", 1.0F);
  spec.latent_size = config.Get("moe_hidden_size", 0);
  spec.latent_norm = {true, config.Get("rms_norm_eps", 1e-5F), /*has_gain=*/true, 1};
  spec.output_norm = {true, config.Get("post_norm_eps", 1e-8F), /*has_gain=*/true, 1};
  spec.gain_before_output_norm = true;
}

template <int kDefault>
std::vector<int> FirstKDense(Config& config, int count) {
  config.Expect("moe_layer_freq", 1);
  return LayersFrom(config, count, config.Get("first_k_dense_replace", kDefault));
}

template <int kDefault>
std::vector<int> TypesOrFirstK(Config& config, int count) {
  config.Expect("moe_layer_freq", 1);
  return SparseTypes(config, count, config.Get("first_k_dense_replace", kDefault));
}

std::vector<int> NumDense(Config& config, int count) {
  return LayersFrom(config, count, config.Get("num_dense_layers", 2));
}

std::vector<int> IfEnabled(Config& config, int count) {
  return config.Get("enable_moe_block", false) ? EveryLayer(config, count) : std::vector<int>();
}

constexpr const char* kWidth = "intermediate_size";
constexpr const char* kMoeWidth = "moe_intermediate_size";
constexpr const char* kSparseMoe = "block_sparse_moe.";
constexpr std::array<Part, 3> kDeepSeekV3 = {HiddenAct, DeepSeekV3Router<8, 4, 25>,
                                             CountedShared<1>};

// clang-format off
constexpr auto kFamilies = std::to_array<Family>({
  {"deepseek_v2", {32, 4096, 1407, 64, 0}, kMoeWidth, FirstKDense<0>,
   {HiddenAct, DeepSeekV2Router, CountedShared<2>}},
  {"deepseek_v3", {61, 7168, 2048, 256, 8}, kMoeWidth, FirstKDense<3>, kDeepSeekV3},
  {"deepseek_v32", {61, 7168, 2048, 256, 8}, kMoeWidth, TypesOrFirstK<3>, kDeepSeekV3},
  {"expertd", {1, 0, 0, 0, 0}, kMoeWidth, ListedLayers, {ReadOptions}},
  {"gemma4", {30, 2304, 0, 0, 0}, kMoeWidth, IfEnabled, {Gemma4, Renormalized}, ""},
  {"glm4_moe", {46, 4096, 1408, 128, 8}, kMoeWidth, FirstKDense<1>,
   {HiddenAct, DeepSeekV3Router<1, 1, 10>, CountedShared<1>}},
  {"glm4_moe_lite", {47, 2048, 1536, 64, 4}, kMoeWidth, TypesOrFirstK<1>,
   {HiddenAct, DeepSeekV3Router<1, 1, 18>, CountedShared<1>}},
  {"glm_moe_dsa", {78, 6144, 2048, 256, 8}, kMoeWidth, TypesOrFirstK<3>,
   {HiddenAct, DeepSeekV3Router<1, 1, 25>, CountedShared<1>}},
  {"gpt_oss", {36, 2880, 2880, 128, 4}, kWidth, EveryLayer, {GptOss, Renormalized},
   "mlp.", Stacking::kInterleaved},
  {"granitemoe", {32, 4096, 11008, 8, 2}, kWidth, EveryLayer, {HiddenAct, Renormalized},
   kSparseMoe},
  {"granitemoeshared", {32, 4096, 11008, 8, 2}, kWidth, EveryLayer,
   {HiddenAct, Renormalized, GraniteShared}, kSparseMoe},
  {"kimi_k2", {61, 7168, 2048, 256, 8}, kMoeWidth, FirstKDense<3>, kDeepSeekV3},
  {"lfm2_moe", {32, 2048, 1792, 32, 4}, kMoeWidth, NumDense, {Lfm2, NormTopK<true>},
   "feed_forward."},
  {"llama4", {48, 5120, 8192, 16, 1}, kWidth, ListedLayers, {HiddenAct, Llama4},
   "feed_forward.", Stacking::kColumns},
  {"minimax_m2", {62, 3072, 1536, 256, 8}, kWidth, EveryLayer,
   {HiddenAct, BiasedSigmoid, Renormalized}, kSparseMoe},
  {"mixtral", {32, 4096, 14336, 8, 2}, kWidth, EveryLayer, {HiddenAct, Renormalized}, kSparseMoe},
  {"muse_spark", {62, 0, 0, 0, 0}, kMoeWidth, TypesOrFirstK<0>,
   {HiddenAct, BiasedSigmoid, MuseSpark}},
  {"nemotron_h", {0, 4096, 7688, 8, 2}, kMoeWidth, HybridPattern,
   {Nemotron, DeepSeekV3Router<1, 1, 10>}, "mixer."},
  {"olmoe", {16, 2048, 2048, 64, 8}, kWidth, EveryLayer, {HiddenAct, NormTopK<false>}},
  {"qwen2_moe", {24, 2048, 1408, 60, 4}, kMoeWidth, SparseStep,
   {HiddenAct, NormTopK<false>, GatedShared<5632>}},
  {"qwen3_5_moe", {40, 2048, 512, 256, 8}, kMoeWidth, EveryLayer,
   {HiddenAct, Renormalized, GatedShared<512>}},
  {"qwen3_moe", {24, 2048, 768, 128, 8}, kMoeWidth, SparseStep, {HiddenAct, NormTopK<false>}},
  {"qwen3_next", {48, 2048, 512, 512, 10}, kMoeWidth, SparseStep,
   {HiddenAct, NormTopK<true>, GatedShared<512>}},
  {"qwen3_vl_moe", {24, 2048, 1408, 60, 4}, kMoeWidth, SparseStep, {HiddenAct, Renormalized},
   "mlp.", Stacking::kColumns},
});
// clang-format on

absl::StatusOr<Family> FindFamily(const std::string& model_type) {
  const std::string name(absl::StripSuffix(model_type, "_text"));
  const auto* family = std::ranges::find(kFamilies, name, &Family::model_type);
  if (family != kFamilies.end()) return *family;
  const auto append_name = [](std::string* out, const Family& f) { out->append(f.model_type); };
  return Invalid("the model_type '", model_type, "' is not supported; the families served are ",
                 absl::StrJoin(kFamilies, ", ", append_name));
}

LayerSpec ReadSpec(const Family& family, Config& config) {
  const auto size = [&](std::initializer_list<const char*> keys, int fallback) {
    const int value = config.GetAny(keys, fallback);
    if (value == 0) config.Require(*keys.begin());
    return value;
  };
  const Sizes& defaults = family.defaults;
  LayerSpec spec = {.hidden_size = size({"hidden_size"}, defaults.hidden_size),
                    .expert_width = size({family.width_key}, defaults.expert_width),
                    .num_experts = size({"num_experts", "num_local_experts", "n_routed_experts"},
                                        defaults.num_experts),
                    .top_k = size({"num_experts_per_tok", "top_k_experts"}, defaults.top_k)};
  for (const Part part : family.parts) {
    if (part != nullptr) part(config, spec);
  }
  return spec;
}

}  // namespace

absl::StatusOr<Architecture> ReadArchitecture(Config& config) {
  config.Require("model_type");
  const std::string model_type = config.Get("model_type", "");
  EXPERTD_RETURN_IF_ERROR(config.status());
  EXPERTD_ASSIGN_OR_RETURN(const Family family, FindFamily(model_type));
  std::vector<int> layers = family.layers(config, family.defaults.layers);
  EXPERTD_RETURN_IF_ERROR(config.status());
  if (layers.empty()) return Invalid("the model has no MoE layers");
  const LayerSpec spec = ReadSpec(family, config);
  EXPERTD_RETURN_IF_ERROR(config.status());
  EXPERTD_RETURN_IF_ERROR(Validate(spec));
  return Architecture{family.model_type, spec, std::move(layers), family.block, family.stacking};
}

}  // namespace expertd
