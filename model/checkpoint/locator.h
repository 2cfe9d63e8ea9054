// Finds a model's matrices among a checkpoint's tensors.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "model/checkpoint/families.h"
#include "model/checkpoint/stored_matrix.h"
#include "model/checkpoint/tensor_store.h"

namespace expertd {

using StoredMatrices = std::map<MatrixId, StoredMatrix>;

// Checks the dtype and shape of each, and that no block holds a tensor that would go unused.
absl::StatusOr<StoredMatrices> LocateMatrices(const Architecture& architecture,
                                              std::optional<MatrixShape> fp8_block,
                                              TensorStore& store);

// The names of all the tensors in the MoE blocks.
std::set<std::string> TensorsOfBlocks(const Architecture& architecture, TensorStore& store);

}  // namespace expertd
