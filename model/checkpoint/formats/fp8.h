// FP8: E4M3 codes, and a scale for the whole matrix, for each output or for each block.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "base/status.h"
#include "model/checkpoint/formats/stored_format.h"
#include "tensor/dtype.h"

namespace expertd::fp8 {

// The shapes that a tensor may have if it holds a scale for each `block`.
inline std::vector<Shape> ShapesOfGrid(const StoredMatrix& matrix, MatrixShape block) {
  const Shape grid = matrix.AsStored(GridOf(matrix.whole, block));
  std::vector<Shape> shapes = {grid, {grid[0], 1, grid[1], 1}};  // The second is ModelOpt's.
  // For transposed experts ModelOpt records the sides swapped, but divides by the numbers in the
  // order of the codes.
  if (matrix.transposed) shapes.push_back({grid[1], 1, grid[0], 1});
  return shapes;
}

// The part of the whole matrix that each of these scales covers.
inline absl::StatusOr<MatrixShape> BlockOf(const MatrixTensors& tensors,
                                           const Quantization& quantization,
                                           const StoredMatrix& matrix, const Slab& scales) {
  const MatrixShape whole = matrix.whole;
  const bool single = scales.tensor.entry.bytes == SizeOf(scales.dtype());
  if (single || tensors.HasShape(scales, {{}, {1}, {1, 1}})) return whole;
  if (tensors.HasShape(scales, {{whole.outputs}, {whole.outputs, 1}, {1, whole.outputs}})) {
    return MatrixShape{1, whole.inputs};
  }

  std::vector<MatrixShape> blocks = quantization.blocks;
  const bool has_default = quantization.method == "fp8" || quantization.method == "modelopt";
  if (blocks.empty() && has_default) blocks = {{kFp8Group, kFp8Group}};
  std::vector<MatrixShape> fitting;
  for (MatrixShape block : blocks) {
    if (matrix.transposed) std::swap(block.outputs, block.inputs);
    if (tensors.HasShape(scales, ShapesOfGrid(matrix, block))) fitting.push_back(block);
  }
  if (fitting.size() == 1) return fitting.front();

  // transformers keeps one scale for the gate and one for the up matrix.
  const bool halves = whole != matrix.shape && matrix.output_step == 1 && !matrix.transposed;
  if (fitting.empty() && halves && tensors.HasShape(scales, {{2, 1}})) return matrix.shape;
  return Invalid(scales.name, " has the shape ", ShapeText(scales.tensor.entry.shape),
                 ", and quantization_config has ", fitting.empty() ? "no" : "more than one",
                 " weight_block_size to explain it");
}

// Some writers store zero points even where all are zero.
inline absl::Status CheckZeroPoints(const MatrixTensors& tensors) {
  const Suffixes suffixes = {"_zero_point"};
  if (!tensors.Has(suffixes)) return absl::OkStatus();
  EXPERTD_ASSIGN_OR_RETURN(const Slab points, tensors.Open(suffixes));
  std::vector<std::byte> chunk;
  constexpr std::int64_t kChunkBytes = 1 << 20;
  for (std::int64_t offset = 0; offset < points.bytes; offset += kChunkBytes) {
    chunk.resize(std::min(kChunkBytes, points.bytes - offset));
    EXPERTD_RETURN_IF_ERROR(points.Read(offset, chunk));
    if (std::ranges::count(chunk, std::byte{0}) == std::ssize(chunk)) continue;
    return Invalid(points.name, ": FP8 with zero points is not supported");
  }
  return absl::OkStatus();
}

inline absl::Status Describe(const MatrixTensors& tensors, const Quantization& quantization,
                             StoredMatrix& matrix) {
  matrix.stored = {CodeType::kE4M3, matrix.whole};
  EXPERTD_RETURN_IF_ERROR(tensors.CheckShape(matrix.codes, {matrix.AsStored(matrix.whole)}));
  const Suffixes suffixes = {"_scale",        "_scale_inv", "_scales",
                             "_weight_scale", ".scale",     ".qscale_weight"};
  // A model that was simply cast to FP8 has no scales, and its codes are its values.
  if (matrix.is_vector || (!quantization.declared && !tensors.Has(suffixes))) {
    return absl::OkStatus();
  }
  EXPERTD_ASSIGN_OR_RETURN(const Slab scales, tensors.Open(suffixes));
  if (!IsFloat(scales.dtype()) && !scales.HoldsExponents()) {
    return Invalid(scales.name, ": expected F32, BF16, F16, F8_E8M0 or U8, got ",
                   DTypeText(scales.dtype()));
  }
  EXPERTD_ASSIGN_OR_RETURN(matrix.stored.block, BlockOf(tensors, quantization, matrix, scales));
  matrix.scales = scales;
  return CheckZeroPoints(tensors);
}

inline StoredFormat Row() {
  return {.description = "F8_E4M3",
          .code_suffixes = {""},
          .code_dtypes = {DType::kF8E4M3},
          .methods = {"compressed-tensors", "fbgemm_fp8", "fp8", "modelopt", "mxfp8"},
          .describe = Describe};
}

}  // namespace expertd::fp8
