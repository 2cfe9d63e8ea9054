// One of a layer's matrices, wherever and however it lies in a checkpoint's files.
#pragma once

#include <cstddef>
#include <cstdint>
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

  std::string name;
  TensorStore::Tensor tensor;
  std::int64_t first_byte = 0;
  std::int64_t bytes = 0;
};

// The slab holds a whole matrix, of which this one may be the gate's or the up's half.
struct StoredMatrix {
  Encoding encoding() const;

  // As WeightSource's functions of these names.
  absl::Status ReadCodes(std::span<std::byte> out) const;
  absl::Status ReadScales(MatrixShape wanted, std::span<float> out) const;
  absl::StatusOr<std::string> Sample() const;

  MatrixShape shape;
  MatrixShape whole;
  // Output i is the whole matrix's output first_output + i * output_step.
  int first_output = 0;
  int output_step = 1;
  bool transposed = false;  // Whether the slabs are [inputs, outputs]. A vector's is.
  Slab codes;
  std::optional<Slab> scales;
  MatrixShape block;  // Of the whole matrix, for each scale.
};

}  // namespace expertd
