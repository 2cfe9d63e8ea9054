// Blocks whose router and experts are both a family's own.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "model/checkpoint/families/experts.h"
#include "model/checkpoint/families/routers.h"

namespace expertd::families {

// An epsilon of 0 becomes the smallest float, which changes only a row of zeros.
inline Norm NormWithGain(Config& config, const char* key, float fallback, float gain_center) {
  const float epsilon = config.Get(key, fallback);
  return {.enabled = true,
          .epsilon = epsilon == 0 ? std::numeric_limits<float>::min() : epsilon,
          .has_gain = true,
          .gain_center = gain_center};
}

inline void GptOss(Config& config, Architecture& model) {
  ClampedSwiglu(config, model);
  model.spec.router.has_bias = true;
  model.spec.has_biases = true;
}

inline void Llama4(Config& /*config*/, Architecture& model) {
  model.spec.router.scoring = Scoring::kSigmoid;
  model.spec.weight_on_input = true;
}

inline void Gemma4(Config& config, Architecture& model) {
  LayerSpec& spec = model.spec;
  ReadFunction(config, "hidden_activation", Function::kGeluTanh, spec);
  spec.router.separate_input = true;
  spec.router.has_expert_scales = true;
  spec.router.input_norm = NormWithGain(config, "rms_norm_eps", 1e-6F, /*gain_center=*/0);
  spec.router.logit_scale = 1 / std::sqrt(static_cast<float>(spec.hidden_size));
}

inline void Nemotron(Config& config, Architecture& model) {
  LayerSpec& spec = model.spec;
  ReadFunction(config, "mlp_hidden_act", Function::kReluSquared, spec);
  spec.activation.gated = false;
  spec.latent_size = config.GetNullable("moe_latent_size", 0);
  spec.shared_width = config.Get("moe_shared_expert_intermediate_size", 7688);
  if (spec.shared_width == 0) spec.shared_width = config.Get("intermediate_size", 21504);
}

inline void MuseSpark(Config& config, Architecture& model) {
  LayerSpec& spec = model.spec;
  spec.router.logit_scale = config.Get("output_multiplier", 0.1767766952966369F);
  spec.router.renormalize = true;
  spec.router.epsilon = 1e-15F;
  Scaled<1.0F>(config, model);
  spec.latent_size = config.Get("moe_hidden_size", 4096);
  spec.latent_norm = NormWithGain(config, "rms_norm_eps", 1e-5F, /*gain_center=*/1);
  spec.output_norm = NormWithGain(config, "post_norm_eps", 1e-8F, /*gain_center=*/1);
  spec.gain_before_output_norm = true;
}

inline void Cohere2(Config& config, Architecture& model) {
  LayerSpec& spec = model.spec;
  spec.router.scoring =
      config.Choose("expert_selection_fn", Scoring::kSoftmax,
                    {{"sigmoid", Scoring::kSigmoid}, {"softmax", Scoring::kSoftmax}});
  NormTopK<true>(config, model);
  if (spec.router.scoring == Scoring::kSoftmax) spec.router.renormalize = true;
  CountedShared<0>(config, model);
  if (spec.shared_width == 0) return;
  spec.shared_scale = spec.router.scale =
      config.Choose("shared_expert_combination_strategy", 0.5F, {{"average", 0.5F}, {"sum", 1.0F}});
}

// As vLLM 0.36 reads it.
inline void KimiK3(Config& config, Architecture& model) {
  LayerSpec& spec = model.spec;
  config.AllowNulls({"activation_situ_beta", "activation_situ_linear_beta", "n_shared_experts",
                     "routed_expert_hidden_size"});
  config.Expect("use_grouped_topk", true);
  if (config.Choose("hidden_act", false, {{"silu", false}, {"situ", true}})) {
    spec.activation = {.function = Function::kSitu,
                       .limit = config.Get("activation_situ_beta", 1.0F),
                       .up_limit = config.Get("activation_situ_linear_beta", 0.0F)};
  }
  spec.latent_size = config.Get("routed_expert_hidden_size", 0);
  if (spec.latent_size > 0 && config.Get("latent_moe_use_norm", false)) {
    spec.sum_norm = NormWithGain(config, "rms_norm_eps", 1e-6F, /*gain_center=*/0);
  }
}

inline void Custom(Config& config, Architecture& model) {
  const auto listed = config.Get("moe_layers", std::vector<int>());
  if (!listed.empty() && std::ranges::max(listed) > model.layers.back()) {
    config.Refuse("moe_layers", "a list of layers below num_hidden_layers");
  }
  ReadOptions(config, model.spec);
}

}  // namespace expertd::families
