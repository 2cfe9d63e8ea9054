#include "model/checkpoint/options.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <type_traits>

#include "absl/strings/str_format.h"
#include "base/ranges.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

template <typename NormRef, typename Visitor>
void VisitNorm(const std::string& name, NormRef& norm, const Visitor& visit) {
  visit(name, norm.enabled);
  visit(name + "_eps", norm.epsilon);
  visit(name + "_gain", norm.has_gain);
  visit(name + "_gain_center", norm.gain_center);
}

// Calls `visit(key, field)`, with the choices as a third argument for an enum. Every fingerprint
// depends on this list, so a new option goes in the next one.
template <typename Spec, typename Visitor>
void ForEachCommonOption(Spec& spec, const Visitor& visit) {
  auto& router = spec.router;
  visit("hidden_size", spec.hidden_size);
  visit("moe_intermediate_size", spec.expert_width);
  visit("num_experts", spec.num_experts);
  visit("num_experts_per_tok", spec.top_k);
  visit("separate_router_input", router.separate_input);
  VisitNorm("router_norm", router.input_norm, visit);
  visit("logit_scale", router.logit_scale);
  visit("router_bias", router.has_bias);
  visit("scoring_func", router.scoring,
        std::map<std::string, Scoring>{{"softmax", Scoring::kSoftmax},
                                       {"sigmoid", Scoring::kSigmoid},
                                       {"none", Scoring::kGiven},
                                       {"sqrtsoftplus", Scoring::kSqrtSoftplus}});
  visit("selection_bias", router.has_selection_bias);
  visit("n_group", router.groups);
  visit("topk_group", router.kept_groups);
  visit("group_score", router.group_score,
        std::map<std::string, GroupScore>{{"max", GroupScore::kMax},
                                          {"top2_sum", GroupScore::kTopTwoSum}});
  visit("norm_topk_prob", router.renormalize);
  visit("norm_topk_eps", router.epsilon);
  visit("routed_scaling_factor", router.scale);
  visit("per_expert_scale", router.has_expert_scales);
  visit("skip_nonpositive_scores", router.skip_nonpositive);
  visit("hidden_act", spec.activation.function, ActivationFunctions());
  visit("gated", spec.activation.gated);
  visit("swiglu_limit", spec.activation.limit);
  visit("swiglu_alpha", spec.activation.alpha);
  visit("swiglu_up_offset", spec.activation.up_offset);
  visit("expert_bias", spec.has_biases);
  visit("weight_on_input", spec.weight_on_input);
  visit("moe_latent_size", spec.latent_size);
  VisitNorm("latent_norm", spec.latent_norm, visit);
  VisitNorm("output_norm", spec.output_norm, visit);
  visit("gain_before_output_norm", spec.gain_before_output_norm);
  visit("shared_expert_intermediate_size", spec.shared_width);
  visit("shared_expert_gate", spec.shared_gated);
}

// These are written out only where they differ from their defaults.
template <typename Spec, typename Visitor>
void ForEachRareOption(Spec& spec, const Visitor& visit) {
  visit("routed_by_caller", spec.router.at_caller);
  visit("logit_cap", spec.router.logit_cap);
  visit("selection_bias_on_logits", spec.router.bias_on_logits);
  visit("norm_topk_min", spec.router.min_sum);
  visit("swiglu_up_limit", spec.activation.up_limit);
  VisitNorm("sum_norm", spec.sum_norm, visit);
  visit("shared_expert_scale", spec.shared_scale);
  visit("shared_activation", spec.has_shared_activation);
  visit("shared_hidden_act", spec.shared_activation.function, ActivationFunctions());
  visit("shared_swiglu_limit", spec.shared_activation.limit);
  visit("shared_swiglu_alpha", spec.shared_activation.alpha);
  visit("shared_swiglu_up_offset", spec.shared_activation.up_offset);
  visit("shared_swiglu_up_limit", spec.shared_activation.up_limit);
}

// A visitor that adds "key=value" to `list`.
auto AppendTo(std::vector<std::string>& list) {
  return [&list](const std::string& key, const auto& field, const auto&... choices) {
    if constexpr (sizeof...(choices) > 0) {
      const auto is_chosen = [&](const auto& choice) { return choice.second == field; };
      list.push_back(absl::StrCat(key, "=", std::ranges::find_if(choices..., is_chosen)->first));
    } else {
      list.push_back(absl::StrCat(key, "=", nlohmann::json(field).dump()));
    }
  };
}

std::vector<std::string> CommonOptions(const LayerSpec& spec) {
  std::vector<std::string> list;
  ForEachCommonOption(spec, AppendTo(list));
  return list;
}

std::vector<std::string> RareOptions(const LayerSpec& spec) {
  std::vector<std::string> list;
  ForEachRareOption(spec, AppendTo(list));
  return list;
}

std::vector<std::string> Except(std::vector<std::string> list, std::span<const std::string> known) {
  std::erase_if(list,
                [&](const std::string& entry) { return std::ranges::contains(known, entry); });
  return list;
}

// Such a key most likely means that another was forgotten.
void RefuseIdleOptions(Config& config, const LayerSpec& spec) {
  const auto needs = [&](const std::string& key, bool met, const std::string& what) {
    if (config.Has(key) && !met) config.Refuse(key, "left out, as it does nothing without " + what);
  };
  for (const auto& [name, norm] :
       {std::pair<std::string, Norm>("router_norm", spec.router.input_norm),
        {"latent_norm", spec.latent_norm},
        {"output_norm", spec.output_norm},
        {"sum_norm", spec.sum_norm}}) {
    needs(name + "_eps", norm.enabled, name);
    needs(name + "_gain_center", norm.has_gain, name + "_gain");
  }
  needs("gain_before_output_norm", spec.output_norm.has_gain, "output_norm_gain");
  for (const char* key : {"norm_topk_eps", "norm_topk_min"}) {
    needs(key, spec.router.renormalize, "norm_topk_prob");
  }
  needs("group_score", spec.router.uses_groups(), "a topk_group below n_group");
  for (const std::string key : {"swiglu_alpha", "swiglu_up_offset"}) {
    needs(key, spec.activation.function == Function::kClampedSilu, "clamped_silu");
    needs("shared_" + key, spec.shared_activation.function == Function::kClampedSilu,
          "clamped_silu");
  }
  for (const char* key : {"shared_expert_scale", "shared_activation"}) {
    needs(key, spec.shared_width > 0, "shared_expert_intermediate_size");
  }
  needs("shared_hidden_act", spec.has_shared_activation, "shared_activation");
  if (spec.router.epsilon < 0) config.Refuse("norm_topk_eps", "at least 0");
}

}  // namespace

const std::map<std::string, Function>& ActivationFunctions() {
  static const std::map<std::string, Function> functions = {
      {"silu", Function::kSilu},
      {"swish", Function::kSilu},
      {"gelu", Function::kGeluErf},
      {"gelu_new", Function::kGeluTanh},
      {"gelu_pytorch_tanh", Function::kGeluTanh},
      {"relu", Function::kRelu},
      {"relu2", Function::kReluSquared},
      {"sigmoid", Function::kSigmoid},
      {"tanh", Function::kTanh},
      {"clamped_silu", Function::kClampedSilu},
      {"capped_silu", Function::kCappedSilu},
      {"situ", Function::kSitu}};
  return functions;
}

void ReadOptions(Config& config, LayerSpec& spec) {
  std::set<std::string> known = {"model_type", "num_hidden_layers", "moe_layers",
                                 "quantization_config"};
  const auto read = [&](const std::string& key, auto& field, const auto&... choices) {
    known.insert(key);
    if constexpr (sizeof...(choices) > 0) {
      field = config.Choose(key, field, choices...);
    } else {
      field = config.Get(key, field);
    }
  };
  ForEachCommonOption(spec, read);
  ForEachRareOption(spec, read);
  spec.shared_activation.gated = spec.activation.gated;
  for (const std::string& key : config.Keys()) {
    if (!known.contains(key)) config.Refuse(key, "left out: model_type 'expertd' has no such key");
  }
  if (!config.Has("topk_group")) spec.router.kept_groups = spec.router.groups;
  RefuseIdleOptions(config, spec);
}

std::string OptionsText(const LayerSpec& spec) {
  std::string text = DTypeText(spec.compute_type);
  ForEachCommonOption(spec,
                      [&](const std::string& key, const auto& field, const auto&... /*choices*/) {
                        absl::StrAppendFormat(&text, " %s=%a", key, static_cast<float>(field));
                      });
  for (const std::string& option : Except(RareOptions(spec), RareOptions({}))) {
    absl::StrAppend(&text, " ", option);
  }
  return text;
}

std::vector<std::string> OptionList(const LayerSpec& spec, std::span<const int> layers,
                                    const LayerOverrides& overrides) {
  std::vector<std::string> list = {"moe_layers=" + RangesText(layers)};
  list.append_range(CommonOptions(spec));
  list.append_range(Except(RareOptions(spec), RareOptions({})));
  for (const int layer : std::views::keys(overrides)) {
    const LayerSpec own = SpecOfLayer(spec, overrides, layer);
    for (const auto options_of : {CommonOptions, RareOptions}) {
      for (const std::string& option : Except(options_of(own), options_of(spec))) {
        list.push_back(absl::StrCat("layers.", layer, ".", option));
      }
    }
  }
  return list;
}

}  // namespace expertd
