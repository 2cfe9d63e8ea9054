// The parts of blocks that say how experts are chosen and weighted.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "model/checkpoint/config.h"
#include "model/checkpoint/families.h"

namespace expertd::families {

// Scores.

inline void Sigmoid(Config& config, Architecture& model) {
  config.Expect("scoring_func", "sigmoid");
  model.spec.router.scoring = Scoring::kSigmoid;
}

inline void BiasedSigmoid(Config& config, Architecture& model) {
  Sigmoid(config, model);
  model.spec.router.has_selection_bias = true;
}

// For the families that give the name of an activation.
template <Scoring kDefault>
void BiasedChosenScores(Config& config, Architecture& model) {
  model.spec.router.scoring =
      config.Choose("scoring_func", kDefault,
                    {{"sigmoid", Scoring::kSigmoid}, {"sqrtsoftplus", Scoring::kSqrtSoftplus}});
  model.spec.router.has_selection_bias = true;
}

// Weights.

inline void Renormalized(Config& /*config*/, Architecture& model) {
  model.spec.router.renormalize = true;
}

template <bool kDefault>
void NormTopK(Config& config, Architecture& model) {
  model.spec.router.renormalize = config.Get("norm_topk_prob", kDefault);
}

// For a family that allows a null, which Python takes for false.
template <bool kDefault>
void NormTopKOrNull(Config& config, Architecture& model) {
  if (!config.IsNull("norm_topk_prob")) NormTopK<kDefault>(config, model);
}

template <float kDefault>
void Scaled(Config& config, Architecture& model) {
  model.spec.router.scale = config.Get("routed_scaling_factor", kDefault);
}

// As DeepSeek-V3 has them, with its epsilon in case they are renormalised.
template <float kDefault>
void GuardedAndScaled(Config& config, Architecture& model) {
  model.spec.router.epsilon = 1e-20F;
  Scaled<kDefault>(config, model);
}

// Whole routers.

// For a router that needs more than a token's hidden state, or that RouterSpec cannot express.
inline void RoutedByCaller(Config& /*config*/, Architecture& model) {
  model.spec.router.at_caller = true;
}

// DeepSeek-V4 looks these layers' experts up by each token's id.
inline void HashRoutedLayers(Config& config, Architecture& model) {
  const auto kinds = config.GetNullable("mlp_layer_types", std::vector<std::string>());
  const int first = kinds.empty() ? config.GetNullable("num_hash_layers", 3) : 0;
  if (!kinds.empty() && kinds.size() < model.layers.size()) {
    return config.Refuse("mlp_layer_types", "as long as num_hidden_layers says");
  }
  for (const int layer : model.layers) {
    if (kinds.empty() ? layer < first : kinds[layer] == "hash_moe") {
      model.overrides[layer].routed_by_caller = true;
    }
  }
}

template <int kGroups, int kKeptGroups, float kScale>
void TopTwoGroups(Config& config, Architecture& model) {
  RouterSpec& router = model.spec.router;
  router.groups = config.Get("n_group", kGroups);
  router.kept_groups = config.Get("topk_group", kKeptGroups);
  router.group_score = GroupScore::kTopTwoSum;
  GuardedAndScaled<kScale>(config, model);
}

template <int kGroups>
void DeepSeekV2Router(Config& config, Architecture& model) {
  RouterSpec& router = model.spec.router;
  config.Expect("scoring_func", "softmax");
  // transformers never normalises, but the code that comes with DeepSeek's checkpoints would.
  if (config.Has("auto_map")) config.Expect("norm_topk_prob", false);
  Scaled<1.0F>(config, model);
  if (config.Choose("topk_method", false, {{"greedy", false}, {"group_limited_greedy", true}})) {
    router.groups = config.Get("n_group", kGroups);
    router.kept_groups = config.Get("topk_group", kGroups);
  }
}

template <int kGroups, int kKeptGroups, float kScale>
void DeepSeekV3Router(Config& config, Architecture& model) {
  BiasedSigmoid(config, model);
  config.Expect("topk_method", "noaux_tc");
  TopTwoGroups<kGroups, kKeptGroups, kScale>(config, model);
}

inline void AfmoeRouter(Config& config, Architecture& model) {
  config.Expect("route_norm", true);
  BiasedSigmoid(config, model);
  Renormalized(config, model);
  GuardedAndScaled<1.0F>(config, model);
}

inline void Axk2Router(Config& config, Architecture& model) {
  config.AllowNulls({"n_group", "topk_group"});
  DeepSeekV3Router<1, 1, 2.5F>(config, model);
}

inline void MimoRouter(Config& config, Architecture& model) {
  config.AllowNulls({"routed_scaling_factor"});
  DeepSeekV3Router<1, 1, 1.0F>(config, model);
}

// The key is the p of a p-norm.
inline void DbrxRouter(Config& config, Architecture& model) {
  const char* key = "ffn_config.moe_normalize_expert_weights";
  config.Expect(key, 1);
  model.spec.router.renormalize = !config.IsNull(key);
}

inline void ErnieRouter(Config& config, Architecture& model) {
  RouterSpec& router = model.spec.router;
  router.has_selection_bias = true;
  router.renormalize = true;
  router.min_sum = config.Get("moe_norm_min", 1e-12F);
}

inline void KolibriRouter(Config& config, Architecture& model) {
  BiasedSigmoid(config, model);
  model.spec.router.bias_on_logits = true;
}

inline void LagunaRouter(Config& config, Architecture& model) {
  config.Expect("moe_apply_router_weight_on_input", false);
  BiasedSigmoid(config, model);
  model.spec.router.logit_cap = std::max(config.Get("moe_router_logit_softcapping", 0.0F), 0.0F);
}

inline void StepRouter(Config& config, Architecture& model) {
  config.Expect("norm_expert_weight", true);
  BiasedSigmoid(config, model);
}

inline void Lfm2Router(Config& config, Architecture& model) {
  RouterSpec& router = model.spec.router;
  router.scoring = Scoring::kSigmoid;
  router.has_selection_bias = config.Get("use_expert_bias", true);
  if (!router.has_selection_bias) model.idle_roles = {Role::kSelectionBias};
  router.epsilon = 1e-6F;
  Scaled<1.0F>(config, model);
}

}  // namespace expertd::families
