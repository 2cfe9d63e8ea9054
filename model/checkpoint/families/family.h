// A row of the table of model families.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "model/checkpoint/config.h"
#include "model/checkpoint/families.h"
#include "model/checkpoint/moe_layers.h"

namespace expertd {

// What transformers assumes for absent keys. With 0 the key is required.
struct DefaultSizes {
  int layers;
  int hidden_size;
  int expert_width;
  int num_experts;
  int top_k;
};

// Keys that mean the same. Where a config has several, the first counts.
using Synonyms = std::vector<std::string>;

// Reads one part of a block's options, once the sizes are known.
using BlockPart = void (*)(Config& config, Architecture& model);

// Where a family's files depart from the usual names and places.
struct Naming {
  const char* block = "mlp.";
  Stacking stacking = Stacking::kRows;
  // Finds the language model's config, if that is not simply config.json.
  nlohmann::json (*text_config)(const nlohmann::json& whole) = nullptr;
  std::map<std::string, Synonyms> keys;  // The family's own, by the usual key.
  Renamings tensors;
};

struct Family {
  const char* model_type;
  DefaultSizes defaults;
  Synonyms width_keys;
  Synonyms count_keys;  // Of the experts.
  LayerRule layers;
  std::vector<BlockPart> parts;
  Naming naming;
};

// By model_type.
const std::vector<Family>& Families();

}  // namespace expertd
