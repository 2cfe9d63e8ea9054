// The parts of blocks that say how experts are chosen and weighted.
#pragma once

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

inline void Lfm2Router(Config& config, Architecture& model) {
  RouterSpec& router = model.spec.router;
  router.scoring = Scoring::kSigmoid;
  router.has_selection_bias = config.Get("use_expert_bias", true);
  if (!router.has_selection_bias) model.idle_roles = {Role::kSelectionBias};
  router.epsilon = 1e-6F;
  Scaled<1.0F>(config, model);
}

}  // namespace expertd::families
