// How a model's config.json gives a LayerSpec, by the table in families/table.cc.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "model/checkpoint/config.h"
#include "model/layer_overrides.h"
#include "model/layer_tensors.h"

namespace expertd {

// How a tensor that stacks all the experts' matrices holds them.
enum class Stacking : std::uint8_t {
  kRows,          // [E, outputs, inputs], with a gate's outputs before the up matrix's.
  kColumns,       // [E, inputs, outputs], likewise.
  kInterleaved,   // [E, inputs, outputs], with gate and up in turn.
  kConcatenated,  // [E * I, H], for the down matrices too.
};

// How some of a layer's tensors begin after "layers.<L>.", and how they are read instead. The first
// that fits applies.
using Renamings = std::vector<std::pair<std::string, std::string>>;

struct Architecture {
  LayerSpec OwnSpec(int layer) const { return SpecOfLayer(spec, overrides, layer); }

  std::string family;
  LayerSpec spec;           // Valid. The two dtypes are left for the tensors to decide.
  std::vector<int> layers;  // The MoE ones, ascending; never empty.
  LayerOverrides overrides;
  std::string block;  // What the block's tensors are called after "layers.<L>.".
  Stacking stacking = Stacking::kRows;
  Renamings renamings;
  // Parts that config.json switches off, whose tensors a checkpoint may still hold.
  std::vector<Role> idle_roles;
};

// The config of the language model, which a multimodal model nests, with its model_type.
nlohmann::json TextConfigOf(const nlohmann::json& whole);

// `config` is the text model's. Refuses, by name, what would not be computed faithfully.
absl::StatusOr<Architecture> ReadArchitecture(Config& config);

}  // namespace expertd
