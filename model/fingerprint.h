// A short name for a model's MoE layers, so that a caller can tell one checkpoint from another.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "model/weight_source.h"

namespace expertd {

// 16 hex digits that hash the LayerSpec and a sample of every matrix of every layer. It does not
// depend on how the tensors are named or sharded. Users store it, so its values must stay. It is
// only a sample: digest.h has the proof.
absl::StatusOr<std::string> Fingerprint(const WeightSource& source);

}  // namespace expertd
