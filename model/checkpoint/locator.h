// Finds a model's matrices among a checkpoint's tensors.
#pragma once

#include <map>

#include "absl/status/statusor.h"
#include "model/checkpoint/block_tensors.h"
#include "model/checkpoint/quantization.h"
#include "model/checkpoint/stored_matrix.h"

namespace expertd {

using StoredMatrices = std::map<MatrixId, StoredMatrix>;

// Checks the dtype and shape of each, and that no block holds a tensor that would go unused.
absl::StatusOr<StoredMatrices> LocateMatrices(const Architecture& architecture,
                                              const Quantization& quantization,
                                              const TensorStore& store,
                                              const std::map<int, BlockTensors>& blocks);

}  // namespace expertd
