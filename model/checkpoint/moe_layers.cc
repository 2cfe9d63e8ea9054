#include "model/checkpoint/moe_layers.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"

namespace expertd {
namespace {

constexpr int kMaxLayers = 4096;

// A list may name layers that the model lacks, as it does after pruning.
using LayerList = std::vector<std::int64_t>;
using Kinds = std::vector<std::string>;

template <typename Predicate>
std::vector<int> LayersWhere(int count, const Predicate& is_moe) {
  std::vector<int> layers;
  for (int layer = 0; layer < count; ++layer) {
    if (is_moe(layer)) layers.push_back(layer);
  }
  return layers;
}

// `count`, which was read from `key`, if it is within the limit.
int Limited(Config& config, const char* key, std::int64_t count) {
  if (count <= kMaxLayers) return static_cast<int>(count);
  config.Refuse(key, absl::StrCat("at most ", kMaxLayers, " layers"));
  return 0;
}

int NumLayers(Config& config, int fallback) {
  return Limited(config, "num_hidden_layers", config.Get("num_hidden_layers", fallback));
}

int Step(Config& config, const char* key) {
  const int step = config.Get(key, 1);
  if (step == 0) config.Refuse(key, "at least 1");
  return std::max(step, 1);
}

}  // namespace

std::vector<int> EveryLayer(Config& config, int count) { return LayersFrom(config, count, 0); }

std::vector<int> SparseStep(Config& config, int count) {
  const int step = Step(config, "decoder_sparse_step");
  const auto dense = config.GetNullable("mlp_only_layers", LayerList());
  return LayersWhere(NumLayers(config, count), [&](int layer) {
    return (layer + 1) % step == 0 && !std::ranges::contains(dense, layer);
  });
}

std::vector<int> ListedLayers(Config& config, int count) {
  count = NumLayers(config, count);
  if (config.Has("moe_layers")) {
    const auto listed = config.Get("moe_layers", LayerList());
    return LayersWhere(count, [&](int layer) { return std::ranges::contains(listed, layer); });
  }
  const int step = Step(config, "interleave_moe_layer_step");
  return LayersWhere(count, [&](int layer) { return (layer + 1) % step == 0; });
}

std::vector<int> HybridPattern(Config& config, int /*count*/) {
  for (const char* key : {"layer_types", "layers_block_type"}) {
    if (!config.Has(key)) continue;
    const auto kinds = config.Get(key, Kinds());
    return LayersWhere(Limited(config, key, std::ssize(kinds)),
                       [&](int layer) { return kinds[layer] == "moe"; });
  }
  const char* key = "hybrid_override_pattern";
  const std::string pattern = config.Get(key, "ME*-");
  return LayersWhere(Limited(config, key, std::ssize(pattern)),
                     [&](int layer) { return pattern[layer] == 'E'; });
}

std::vector<int> LayersFrom(Config& config, int count, std::int64_t dense) {
  return LayersWhere(NumLayers(config, count), [&](int layer) { return layer >= dense; });
}

std::vector<int> SparseTypes(Config& config, int count, std::int64_t dense) {
  const char* key = "mlp_layer_types";
  if (!config.Has(key)) return LayersFrom(config, count, dense);
  const auto kinds = config.Get(key, Kinds());
  count = NumLayers(config, count);
  if (std::ssize(kinds) < count) {
    config.Refuse(key, "as long as num_hidden_layers says");
    return {};
  }
  return LayersWhere(count, [&](int layer) { return kinds[layer] == "sparse"; });
}

}  // namespace expertd
