// Where families keep the config of their language model.
#pragma once

#include <algorithm>

#include "nlohmann/json.hpp"

namespace expertd::families {

using Json = nlohmann::json;

// The object at `key`, or else `config` itself.
inline Json Within(const Json& config, const char* key) {
  return config.contains(key) && config[key].is_object() ? config[key] : config;
}

inline Json TextConfig(const Json& whole) { return Within(whole, "text_config"); }

inline Json TextOrLanguageConfig(const Json& whole) {
  return Within(TextConfig(whole), "language_config");
}

inline Json ThinkerConfig(const Json& whole) { return TextConfig(Within(whole, "thinker_config")); }

// The block's keys are moved out of DBRX's ffn_config.
inline Json WithFfnConfig(const Json& whole) {
  Json config = whole;
  const Json ffn = Within(whole, "ffn_config");
  for (const auto& [key, value] : ffn.items()) {
    if (key.starts_with("moe_") || key.starts_with("ffn_")) config["ffn_config." + key] = value;
  }
  config["ffn_config.ffn_act_fn.name"] = Within(ffn, "ffn_act_fn").value("name", Json("silu"));
  return config;
}

// Hunyuan may list K for each layer. Layers that differ are left to be refused.
inline Json WithOneTopK(const Json& whole) {
  Json config = whole;
  const Json list = whole.value("moe_topk", Json());
  if (list.is_array() && !list.empty() && std::ranges::count(list, list[0]) == std::ssize(list)) {
    config["moe_topk"] = list[0];
  }
  return config;
}

}  // namespace expertd::families
