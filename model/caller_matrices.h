// The quantised matrices that stay with a caller, such as attention's, read as experts' are.
#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "model/checkpoint/block_tensors.h"
#include "model/checkpoint/quantization.h"
#include "model/weight_source.h"

namespace expertd {

// Thread-safe.
struct CallerMatrix {
  // `values` is [outputs, inputs].
  absl::Status Read(std::span<float> values) const;

  std::set<std::string> tensor_names;  // Its codes, scales and so on.
  std::shared_ptr<const WeightSource> source;
};

class CallerMatrices {
 public:
  // As TensorStore::Open.
  static absl::StatusOr<CallerMatrices> Open(const std::filesystem::path& directory,
                                             const std::string& file);

  // `name` is what the tensor would be called if it were plain. It reads no weights.
  absl::StatusOr<CallerMatrix> Find(const std::string& name, MatrixShape shape) const;

 private:
  CallerMatrices(Quantization quantization, TensorStore store);

  Quantization quantization_;
  std::shared_ptr<const TensorStore> store_;
  BlockTensors tensors_;  // All, each under its whole name.
};

}  // namespace expertd
