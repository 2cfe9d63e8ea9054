// The options in which a model's layers may differ. No size is among them.
#pragma once

#include <map>
#include <optional>

#include "model/layer_spec.h"

namespace expertd {

struct LayerOverride {
  std::optional<Activation> activation;
  std::optional<Activation> shared_activation;
  bool routed_by_caller = false;
};

// By layer. One with no entry has the model's common spec.
using LayerOverrides = std::map<int, LayerOverride>;

inline LayerSpec SpecOfLayer(LayerSpec common, const LayerOverrides& overrides, int layer) {
  const auto found = overrides.find(layer);
  if (found == overrides.end()) return common;
  const LayerOverride& own = found->second;
  if (own.activation) common.activation = *own.activation;
  if (own.shared_activation) {
    common.has_shared_activation = true;
    common.shared_activation = *own.shared_activation;
  }
  if (own.routed_by_caller) common.router = {.at_caller = true};
  return common;
}

}  // namespace expertd
