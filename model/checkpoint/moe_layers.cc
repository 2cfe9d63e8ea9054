#include "model/checkpoint/moe_layers.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"

namespace expertd {
namespace {

constexpr int kMaxLayers = 4096;

template <typename Predicate>
std::vector<int> LayersWhere(Config& config, int count, const Predicate& is_moe) {
  count = config.Get("num_hidden_layers", count);
  if (count > kMaxLayers) config.Refuse("num_hidden_layers", absl::StrCat("at most ", kMaxLayers));
  std::vector<int> layers;
  for (int layer = 0; layer < std::min(count, kMaxLayers); ++layer) {
    if (is_moe(layer)) layers.push_back(layer);
  }
  return layers;
}

int Step(Config& config, const char* key) {
  const int step = config.Get(key, 1);
  if (step == 0) config.Refuse(key, "at least 1");
  return std::max(step, 1);
}

// `kinds`, read from `key`, has an entry for each layer.
template <typename Kinds, typename Kind>
std::vector<int> LayersOfKind(Config& config, const char* key, const Kinds& kinds, Kind moe) {
  return LayersWhere(config, static_cast<int>(kinds.size()), [&](int layer) {
    if (layer < std::ssize(kinds)) return kinds[layer] == moe;
    config.Refuse(key, "as long as num_hidden_layers says");
    return false;
  });
}

}  // namespace

std::vector<int> EveryLayer(Config& config, int count) { return LayersFrom(config, count, 0); }

std::vector<int> SparseStep(Config& config, int count) {
  const int step = Step(config, "decoder_sparse_step");
  const auto dense = config.Get("mlp_only_layers", std::vector<int>());
  return LayersWhere(config, count, [&](int layer) {
    return (layer + 1) % step == 0 && std::ranges::count(dense, layer) == 0;
  });
}

std::vector<int> ListedLayers(Config& config, int count) {
  const int step = Step(config, "interleave_moe_layer_step");
  const auto listed = config.Get("moe_layers", std::vector<int>());
  if (!listed.empty() && std::ranges::max(listed) >= config.Get("num_hidden_layers", count)) {
    config.Refuse("moe_layers", "a list of layers below num_hidden_layers");
  }
  return LayersWhere(config, count, [&](int layer) {
    return config.Has("moe_layers") ? std::ranges::count(listed, layer) > 0
                                    : (layer + 1) % step == 0;
  });
}

std::vector<int> HybridPattern(Config& config, int /*count*/) {
  for (const char* key : {"layers_block_type", "layer_types"}) {
    if (!config.Has(key)) continue;
    return LayersOfKind(config, key, config.Get(key, std::vector<std::string>()), "moe");
  }
  const char* key = "hybrid_override_pattern";
  config.Require(key);
  return LayersOfKind(config, key, config.Get(key, ""), 'E');
}

std::vector<int> LayersFrom(Config& config, int count, int dense) {
  return LayersWhere(config, count, [&](int layer) { return layer >= dense; });
}

std::vector<int> SparseTypes(Config& config, int count, int dense) {
  const char* key = "mlp_layer_types";
  if (!config.Has(key)) return LayersFrom(config, count, dense);
  return LayersOfKind(config, key, config.Get(key, std::vector<std::string>()), "sparse");
}

}  // namespace expertd
