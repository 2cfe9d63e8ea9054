// One of a layer's matrices, wherever and however it lies in a checkpoint's files.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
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
  absl::StatusOr<std::unique_ptr<std::byte[]>> ReadAll() const;
  absl::StatusOr<bool> IsAllZero() const;
  DType dtype() const { return tensor.entry.dtype; }
  // Whether it holds E8M0 numbers, which files also type as U8.
  bool HoldsExponents() const { return dtype() == DType::kF8E8M0 || dtype() == DType::kU8; }
  DType scale_type() const { return HoldsExponents() ? DType::kF8E8M0 : dtype(); }

  std::string name;
  TensorStore::Tensor tensor;
  std::int64_t first_byte = 0;
  std::int64_t bytes = 0;
};

// A stored tensor may fuse a gate and an up matrix. `whole` is then the two together, and this
// matrix is half of its outputs.
struct StoredMatrix {
  Encoding encoding() const;  // Of this matrix, where `stored` is that of the whole.

  // Whether it is the first or the second half of a fused tensor's outputs.
  bool is_half() const { return whole != shape && output_step == 1; }

  // The shape of a tensor that has these sides, in this matrix's orientation.
  Shape AsStored(MatrixShape sides) const;

  // These implement WeightSource's functions of the same names.
  absl::Status ReadCodes(std::span<std::byte> out) const;
  absl::Status ReadScales(MatrixShape wanted, std::span<float> out) const;
  absl::Status ReadZeroPoints(MatrixShape wanted, std::span<std::int8_t> out) const;
  absl::StatusOr<float> ReadTensorScale() const;
  absl::StatusOr<std::string> Sample() const;

  // Its codes from a slab with a row for each output, or from one with a column of such elements.
  absl::Status ReadRows(std::span<std::byte> out) const;
  absl::Status ReadTransposed(int element_bytes, std::span<std::byte> out) const;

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
  std::optional<Slab> zero_points;
  std::optional<Slab> group_index;
  struct TensorScale {
    Slab number;
    bool divides = false;
  };
  std::optional<TensorScale> tensor_scale;

  // For codes that are not stored as their CodeType has them.
  absl::Status (*unpack)(const StoredMatrix& matrix, std::span<std::byte> out) = nullptr;
  // That of a block of the whole matrix, given all of `zero_points`.
  absl::StatusOr<int> (*zero_point_at)(const StoredMatrix& matrix, const std::byte* points, int row,
                                       int column) = nullptr;
};

}  // namespace expertd
