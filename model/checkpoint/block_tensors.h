// Which of a checkpoint's tensors belong to which MoE block, whatever model class saved them.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "model/checkpoint/families.h"
#include "model/checkpoint/tensor_store.h"

namespace expertd {

struct PlaceInBlock {
  int layer = 0;
  std::string name;  // What follows the block's own name, such as "gate.weight".
};

// Nothing if the tensor lies outside the MoE blocks, or in a router that is the caller's.
std::optional<PlaceInBlock> PlaceOf(const Architecture& architecture, std::string_view tensor);

// The checkpoint's name for each tensor of one block, by its name within the block.
using BlockTensors = std::map<std::string, std::string>;

// Has an entry for every MoE layer. Refuses two tensors that claim the same place.
absl::StatusOr<std::map<int, BlockTensors>> FindBlocks(const Architecture& architecture,
                                                       const TensorStore& store);

}  // namespace expertd
