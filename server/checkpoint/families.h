// The table of model families: how each one's config.json gives a LayerSpec, and names its tensors.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/layer_spec.h"
#include "server/checkpoint/config.h"

namespace expertd {

// One way to name a layer's tensors. All names follow "model.layers.<L>." and `block`.
struct TensorNames {
  const char* block;
  const char* router;
  // "$0" stands for the expert's number. Without it the tensor is stacked, [E, outputs, inputs],
  // and a name shared by gate and up holds each expert's gate rows and then its up rows.
  const char* gate;
  const char* up;
  const char* down;
};

struct Architecture {
  std::string family;
  LayerSpec spec;                    // Valid. The two dtypes are left for the tensors to decide.
  std::vector<int> layers;           // The MoE ones, ascending; never empty.
  std::vector<TensorNames> namings;  // The published one first.
};

// Refuses, by name, a family or an option that would not be computed faithfully.
absl::StatusOr<Architecture> ReadArchitecture(Config& config);

}  // namespace expertd
