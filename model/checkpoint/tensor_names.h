// The names that checkpoints give to the tensors of a block.
#pragma once

#include <string>
#include <vector>

#include "model/layer_tensors.h"

namespace expertd {

struct TensorName {
  // The name within the block. "$0" stands for an expert's number. An experts' tensor whose name
  // lacks it stacks all the experts.
  const char* pattern;
  bool fused = false;  // Whether it holds both gate and up.
  // Whether all the gate's outputs come first even in a family that interleaves the two.
  bool in_halves = false;
  bool interleaved = false;  // Whether gate and up take turns in any family.
};

// The first is the one for model_type "expertd". A checkpoint may use any.
std::vector<TensorName> NamesOf(Role role);

}  // namespace expertd
