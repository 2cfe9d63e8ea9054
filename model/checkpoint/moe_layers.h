// The rules by which config.json says which decoder layers are MoE.
#pragma once

#include <cstdint>
#include <vector>

#include "model/checkpoint/config.h"

namespace expertd {

// Gives the MoE layers, ascending. `count` stands in for an absent num_hidden_layers.
using LayerRule = std::vector<int> (*)(Config& config, int count);

std::vector<int> EveryLayer(Config& config, int count);

// By `decoder_sparse_step` and `mlp_only_layers`.
std::vector<int> SparseStep(Config& config, int count);

// By `moe_layers`, or else `interleave_moe_layer_step`.
std::vector<int> ListedLayers(Config& config, int count);

// By `layers_block_type`, or else `hybrid_override_pattern`, whose length is the number of layers.
std::vector<int> HybridPattern(Config& config, int count);

// All but the first `dense`.
std::vector<int> LayersFrom(Config& config, int count, std::int64_t dense);

// Those that `mlp_layer_types` calls sparse, or with no such key, all but the first `dense`.
std::vector<int> SparseTypes(Config& config, int count, std::int64_t dense);

// As SparseTypes, but with no such key `moe_layer_freq` counts too: a step, or a flag for each
// layer.
std::vector<int> SparseTypesOrFrequency(Config& config, int count, std::int64_t dense);

template <std::int64_t kDefault>
std::vector<int> FirstKDense(Config& config, int count) {
  return LayersFrom(config, count, config.Get("first_k_dense_replace", kDefault));
}

template <std::int64_t kDefault>
std::vector<int> TypesOrFirstK(Config& config, int count) {
  return SparseTypes(config, count, config.Get("first_k_dense_replace", kDefault));
}

template <int kDense>
std::vector<int> TypesOrFixed(Config& config, int count) {
  return SparseTypes(config, count, kDense);
}

template <std::int64_t kDefault>
std::vector<int> TypesOrFirstKAndFrequency(Config& config, int count) {
  return SparseTypesOrFrequency(config, count, config.Get("first_k_dense_replace", kDefault));
}

// The rules of single families.
std::vector<int> ErnieLayers(Config& config, int count);
std::vector<int> FlintLayers(Config& config, int count);
std::vector<int> Gemma4Layers(Config& config, int count);
std::vector<int> JambaLayers(Config& config, int count);
std::vector<int> KolibriLayers(Config& config, int count);
std::vector<int> LongcatLayers(Config& config, int count);
std::vector<int> MiniMaxM3Layers(Config& config, int count);
std::vector<int> StepLayers(Config& config, int count);

}  // namespace expertd
