#include "model/checkpoint/moe_layers.h"

#include <algorithm>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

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

int Step(Config& config, const char* key, int fallback = 1) {
  const int step = config.Get(key, fallback);
  if (step == 0) config.Refuse(key, "at least 1");
  return std::max(step, 1);
}

// Every step-th layer that `mlp_only_layers` does not list.
std::vector<int> UnlistedLayers(Config& config, int count, int step, const LayerList& fallback) {
  const auto dense = config.GetNullable("mlp_only_layers", fallback);
  return LayersWhere(NumLayers(config, count), [&](int layer) {
    return (layer + 1) % step == 0 && !std::ranges::contains(dense, layer);
  });
}

// The layers whose entry in the list at `key` satisfies `is_moe`.
template <typename Entry, typename Predicate>
std::vector<int> LayersByEntry(Config& config, int count, const char* key,
                               const Predicate& is_moe) {
  const auto entries = config.Get(key, std::vector<Entry>());
  count = NumLayers(config, count);
  if (std::ssize(entries) < count) {
    config.Refuse(key, "as long as num_hidden_layers says");
    return {};
  }
  return LayersWhere(count, [&](int layer) { return is_moe(layer, entries[layer]); });
}

}  // namespace

std::vector<int> EveryLayer(Config& config, int count) { return LayersFrom(config, count, 0); }

std::vector<int> SparseStep(Config& config, int count) {
  return UnlistedLayers(config, count, Step(config, "decoder_sparse_step"), {});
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
  return LayersByEntry<std::string>(
      config, count, key, [](int /*layer*/, const std::string& kind) { return kind == "sparse"; });
}

std::vector<int> SparseTypesOrFrequency(Config& config, int count, std::int64_t dense) {
  const char* key = "moe_layer_freq";
  if (config.Has("mlp_layer_types") || !config.Has(key)) return SparseTypes(config, count, dense);
  if (config.IsList(key)) {
    return LayersByEntry<int>(config, count, key,
                              [&](int layer, int flag) { return layer >= dense && flag != 0; });
  }
  const int step = Step(config, key);
  return LayersWhere(NumLayers(config, count),
                     [&](int layer) { return layer >= dense && layer % step == 0; });
}

std::vector<int> ErnieLayers(Config& config, int count) {
  const int step = Step(config, "moe_layer_interval");
  const auto first = config.Get("moe_layer_start_index", std::int64_t{1});
  const auto last = config.Get("moe_layer_end_index", std::int64_t{-1});
  return LayersWhere(NumLayers(config, count), [&](int layer) {
    return (layer + 1) % step == 0 && layer >= first && (last == -1 || layer <= last);
  });
}

std::vector<int> FlintLayers(Config& config, int count) {
  return UnlistedLayers(config, count, Step(config, "decoder_sparse_step"), {0, 1});
}

std::vector<int> Gemma4Layers(Config& config, int count) {
  return config.Get("enable_moe_block", false) ? EveryLayer(config, count) : std::vector<int>();
}

std::vector<int> JambaLayers(Config& config, int count) {
  const int period = Step(config, "expert_layer_period", 2);
  const int offset = config.Get("expert_layer_offset", 1);
  return LayersWhere(NumLayers(config, count), [&](int layer) { return layer % period == offset; });
}

std::vector<int> KolibriLayers(Config& config, int count) {
  return UnlistedLayers(config, count, /*step=*/1, {0, 1});
}

// A decoder layer has two attention modules, and num_hidden_layers counts those.
std::vector<int> LongcatLayers(Config& config, int count) {
  count = Limited(config, "num_layers", config.Get("num_layers", count));
  return LayersWhere(NumLayers(config, 2 * count) / 2, [](int /*layer*/) { return true; });
}

std::vector<int> MiniMaxM3Layers(Config& config, int count) {
  return SparseTypesOrFrequency(config, count, 0);
}

std::vector<int> StepLayers(Config& config, int count) {
  const char* key = "moe_layers_enum";
  if (config.Has("mlp_layer_types") || !config.Has(key)) {
    return SparseTypesOrFrequency(config, count, config.Has("moe_layer_freq") ? 0 : 3);
  }
  LayerList listed;
  if (config.IsList(key)) {
    listed = config.Get(key, listed);
  } else {
    const std::string text = config.Get(key, "");
    for (const absl::string_view number : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
      if (!absl::SimpleAtoi(number, &listed.emplace_back())) config.Refuse(key, "a list of layers");
    }
  }
  return LayersWhere(NumLayers(config, count),
                     [&](int layer) { return std::ranges::contains(listed, layer); });
}

}  // namespace expertd
