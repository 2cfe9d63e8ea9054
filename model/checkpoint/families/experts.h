// The parts of blocks that describe the routed and the shared experts.
#pragma once

#include <algorithm>
#include <climits>
#include <map>
#include <string>
#include <vector>

#include "model/checkpoint/config.h"
#include "model/checkpoint/families.h"
#include "model/checkpoint/options.h"

namespace expertd::families {

// Activations.

inline void ReadFunction(Config& config, const char* key, Function fallback, LayerSpec& spec) {
  std::map<std::string, Function> functions = ActivationFunctions();
  // transformers' other implementations of the same two functions.
  functions.insert({{"gelu_python", Function::kGeluErf},
                    {"gelu_accurate", Function::kGeluTanh},
                    {"gelu_fast", Function::kGeluTanh},
                    {"gelu_python_tanh", Function::kGeluTanh}});
  spec.activation.function = config.Choose(key, fallback, functions);
}

inline void HiddenAct(Config& config, Architecture& model) {
  ReadFunction(config, "hidden_act", Function::kSilu, model.spec);
}

// For a family that obeys the key in only some of its experts.
inline void OnlySilu(Config& config, Architecture& /*model*/) {
  config.Choose("hidden_act", true, {{"silu", true}, {"swish", true}});
}

inline void ClampedSilu(Config& config, Architecture& model) {
  model.spec.activation = {.function = Function::kClampedSilu,
                           .limit = config.GetLimit("swiglu_limit", 10)};
}

inline void ClampedSwiglu(Config& config, Architecture& model) {
  Activation& activation = model.spec.activation;
  activation = kClampedSwiglu;
  activation.limit = config.GetLimit("swiglu_limit", kClampedSwiglu.limit);
  activation.alpha = config.Get("swiglu_alpha", kClampedSwiglu.alpha);
}

// The shared expert keeps hidden_act.
inline void ClampedSiluIfRouted(Config& config, Architecture& model) {
  HiddenAct(config, model);
  model.spec.has_shared_activation = true;
  model.spec.shared_activation = model.spec.activation;
  ClampedSilu(config, model);
}

// Each layer has a limit for its routed experts and one for its shared expert. 0 is none.
inline void CappedSiluByLayer(Config& config, Architecture& model) {
  const auto activations = [&](const char* key) {
    std::vector<Activation> list;
    for (const float limit : config.GetLimits(key)) {
      list.push_back(
          {.function = limit == 0 ? Function::kSilu : Function::kCappedSilu, .limit = limit});
    }
    const std::size_t layers = model.layers.back() + 1;
    if (!list.empty() && list.size() < layers)
      config.Refuse(key, "as long as num_hidden_layers says");
    list.resize(layers);
    return list;
  };
  const std::vector<Activation> routed = activations("swiglu_limits");
  const std::vector<Activation> shared = activations("swiglu_limits_shared");
  for (const int layer : model.layers) {
    if (!routed[layer].clamps() && !shared[layer].clamps()) continue;
    if (model.spec.activation.function != Function::kSilu) OnlySilu(config, model);
    model.overrides[layer] = {.activation = routed[layer], .shared_activation = shared[layer]};
  }
}

inline void Inkling2Situ(Config& config, Architecture& model) {
  const char* up_key = "mlp_up_softcap";
  model.spec.activation = {.function = Function::kSitu,
                           .limit = config.Get("mlp_gate_softcap", 4.0F),
                           .up_limit = config.Get(up_key, 25.0F)};
  if (model.spec.activation.up_limit == 0) config.Refuse(up_key, "above 0");
}

// In the published configs, intermediate_size is the experts' width.
inline void InklingWidth(Config& config, Architecture& model) {
  if (!config.Has("dense_intermediate_size")) return;
  model.spec.expert_width = config.Get("intermediate_size", 24576);
}

inline void NoMlpBias(Config& config, Architecture& /*model*/) { config.Expect("mlp_bias", false); }

// Shared experts.

// Several shared experts are one that is as wide as all of them.
inline void SetSharedWidth(std::int64_t count, int width, LayerSpec& spec) {
  spec.shared_width = static_cast<int>(std::min<std::int64_t>(count * width, INT_MAX));
}

template <int kDefault>
void CountedShared(Config& config, Architecture& model) {
  SetSharedWidth(config.Get("n_shared_experts", kDefault), model.spec.expert_width, model.spec);
}

inline void OneShared(Config& /*config*/, Architecture& model) {
  model.spec.shared_width = model.spec.expert_width;
}

template <int kDefault>
void PlainShared(Config& config, Architecture& model) {
  model.spec.shared_width = config.Get("shared_expert_intermediate_size", kDefault);
}

template <int kDefault>
void GatedShared(Config& config, Architecture& model) {
  PlainShared<kDefault>(config, model);
  model.spec.shared_gated = model.spec.shared_width > 0;
  if (!model.spec.shared_gated) model.idle_roles = {Role::kSharedWeight};
}

template <int kDefault>
void GraniteShared(Config& config, Architecture& model) {
  const char* key = "shared_intermediate_size";
  model.spec.shared_width = config.Get(key, kDefault);
  if (config.Has(key) && model.spec.shared_width == 0) {
    model.idle_roles = {Role::kSharedUp, Role::kSharedDown};
  }
}

inline void Dots3Shared(Config& config, Architecture& model) {
  const int width = config.Get("moe_shared_expert_intermediate_size",
                               config.Get("shared_experts_intermediate_size", 1536));
  SetSharedWidth(config.Get("n_shared_experts", 1), width, model.spec);
}

inline void HyV3Shared(Config& config, Architecture& model) {
  CountedShared<1>(config, model);
  int& width = model.spec.shared_width;
  if (width == 0) width = config.Get("intermediate_size", 13312);
}

}  // namespace expertd::families
