#include "model/checkpoint/options.h"

#include <algorithm>
#include <set>
#include <type_traits>

#include "absl/strings/str_format.h"
#include "base/ranges.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

// Calls `visit(key, field)`, with the choices as a third argument for an enum.
template <typename Spec, typename Visitor>
void ForEachOption(Spec& spec, const Visitor& visit) {
  const auto visit_norm = [&](const std::string& name, auto& norm) {
    visit(name, norm.enabled);
    visit(name + "_eps", norm.epsilon);
    visit(name + "_gain", norm.has_gain);
    visit(name + "_gain_center", norm.gain_center);
  };
  auto& router = spec.router;
  visit("hidden_size", spec.hidden_size);
  visit("moe_intermediate_size", spec.expert_width);
  visit("num_experts", spec.num_experts);
  visit("num_experts_per_tok", spec.top_k);
  visit("separate_router_input", router.separate_input);
  visit_norm("router_norm", router.input_norm);
  visit("logit_scale", router.logit_scale);
  visit("router_bias", router.has_bias);
  visit("scoring_func", router.scoring,
        std::map<std::string, Scoring>{{"softmax", Scoring::kSoftmax},
                                       {"sigmoid", Scoring::kSigmoid},
                                       {"none", Scoring::kGiven}});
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
  visit_norm("latent_norm", spec.latent_norm);
  visit_norm("output_norm", spec.output_norm);
  visit("gain_before_output_norm", spec.gain_before_output_norm);
  visit("shared_expert_intermediate_size", spec.shared_width);
  visit("shared_expert_gate", spec.shared_gated);
}

// Such a key most likely means that another was forgotten.
void RefuseIdleOptions(Config& config, const LayerSpec& spec) {
  const auto needs = [&](const std::string& key, bool met, const std::string& what) {
    if (config.Has(key) && !met) config.Refuse(key, "left out, as it does nothing without " + what);
  };
  for (const auto& [name, norm] :
       {std::pair<std::string, Norm>("router_norm", spec.router.input_norm),
        {"latent_norm", spec.latent_norm},
        {"output_norm", spec.output_norm}}) {
    needs(name + "_eps", norm.enabled, name);
    needs(name + "_gain_center", norm.has_gain, name + "_gain");
  }
  needs("gain_before_output_norm", spec.output_norm.has_gain, "output_norm_gain");
  needs("norm_topk_eps", spec.router.renormalize, "norm_topk_prob");
  needs("group_score", spec.router.uses_groups(), "a topk_group below n_group");
  for (const char* key : {"swiglu_alpha", "swiglu_up_offset"}) {
    needs(key, spec.activation.function == Function::kClampedSilu, "clamped_silu");
  }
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
      {"capped_silu", Function::kCappedSilu}};
  return functions;
}

void ReadOptions(Config& config, LayerSpec& spec) {
  std::set<std::string> known = {"model_type", "num_hidden_layers", "moe_layers",
                                 "quantization_config"};
  ForEachOption(spec, [&](const std::string& key, auto& field, const auto&... choices) {
    known.insert(key);
    if constexpr (sizeof...(choices) > 0) {
      field = config.Choose(key, field, choices...);
    } else {
      field = config.Get(key, field);
    }
  });
  for (const std::string& key : config.Keys()) {
    if (!known.contains(key)) config.Refuse(key, "left out: model_type 'expertd' has no such key");
  }
  if (!config.Has("topk_group")) spec.router.kept_groups = spec.router.groups;
  RefuseIdleOptions(config, spec);
}

std::string OptionsText(const LayerSpec& spec) {
  std::string text = DTypeText(spec.compute_type);
  ForEachOption(spec, [&](const std::string& key, const auto& field, const auto&... /*choices*/) {
    absl::StrAppendFormat(&text, " %s=%a", key, static_cast<float>(field));
  });
  return text;
}

std::vector<std::string> OptionList(const LayerSpec& spec, std::span<const int> layers) {
  std::vector<std::string> list = {"moe_layers=" + RangesText(layers)};
  ForEachOption(spec, [&](const std::string& key, const auto& field, const auto&... choices) {
    if constexpr (sizeof...(choices) > 0) {
      const auto is_chosen = [&](const auto& choice) { return choice.second == field; };
      list.push_back(absl::StrCat(key, "=", std::ranges::find_if(choices..., is_chosen)->first));
    } else {
      list.push_back(absl::StrCat(key, "=", nlohmann::json(field).dump()));
    }
  });
  return list;
}

}  // namespace expertd
