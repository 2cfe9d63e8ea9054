// One of a layer's matrices, wherever and however it lies in a checkpoint's files.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>

#include "model/checkpoint/tensor_store.h"
#include "model/formats.h"

namespace expertd {

// A tensor, or one expert's part of a stacked one.
struct Slab {
  absl::Status Read(std::int64_t offset, std::span<std::byte> out) const {
    return tensor.file->Read(tensor.entry, first_byte + offset, out);
  }
  DType dtype() const { return tensor.entry.dtype; }
  // Whether it holds E8M0 numbers, which files also type as U8.
  bool HoldsExponents() const { return dtype() == DType::kF8E8M0 || dtype() == DType::kU8; }

  std::string name;
  TensorStore::Tensor tensor;
  std::int64_t first_byte = 0;
  std::int64_t bytes = 0;
};

// A stored tensor may fuse a gate and an up matrix. `whole` is then the two together, and this
// matrix is half of its outputs.
struct StoredMatrix {
  Encoding encoding() const;  // Of this matrix, where `stored` is that of the whole.

  // The shape of a tensor that has these sides, in this matrix's orientation.
  Shape AsStored(MatrixShape sides) const;

  // These implement WeightSource's functions of the same names.
  absl::Status ReadCodes(std::span<std::byte> out) const;
  absl::Status ReadScales(MatrixShape wanted, std::span<float> out) const;
  absl::StatusOr<std::string> Sample() const;

  MatrixShape shape;
  MatrixShape whole;
  bool is_vector = false;
  // Output i is the whole matrix's output first_output + i * output_step.
  int first_output = 0;
  int output_step = 1;
  bool transposed = false;  // Whether the slabs are [inputs, outputs]. A vector counts as one row.
  Encoding stored;
  Slab codes;
  std::optional<Slab> scales;  // Quantised codes without them have a scale of 1.
  float max_scale = std::numeric_limits<float>::infinity();
};

}  // namespace expertd
