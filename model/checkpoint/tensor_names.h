// The names that checkpoints give to the tensors of a block.
#pragma once

#include <string>
#include <vector>

#include "model/layer_tensors.h"

namespace expertd {

struct TensorName {
  // What follows the block's own name, or the layer's if `beside_block`. "$0" is an expert's
  // number: without it, a tensor of the experts holds them all.
  const char* pattern;
  bool fused = false;  // Whether it holds both gate and up.
  bool beside_block = false;
};

// The first is the one for model_type "expertd". A checkpoint may use any.
std::vector<TensorName> NamesOf(Role role);

}  // namespace expertd
