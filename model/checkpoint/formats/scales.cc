#include "model/checkpoint/formats/scales.h"

#include <optional>
#include <utility>
#include <vector>

#include "base/status.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

// The shapes that a tensor may have if it holds a scale for each `block`.
std::vector<Shape> ShapesOfGrid(const StoredMatrix& matrix, MatrixShape block) {
  const Shape grid = matrix.AsStored(GridOf(matrix.whole, block));
  std::vector<Shape> shapes = {grid, {grid[0], 1, grid[1], 1}};  // The second is ModelOpt's.
  // For transposed experts ModelOpt records the sides swapped, but divides by the numbers in the
  // order of the codes.
  if (matrix.transposed) shapes.push_back({grid[1], 1, grid[0], 1});
  return shapes;
}

// Configs can give single modules a group size of their own. No two powers of two would cut a row
// into the same number of groups, so such a size needs no config.
std::optional<MatrixShape> EvenGroupOf(const MatrixTensors& tensors, const StoredMatrix& matrix,
                                       const Slab& scales) {
  for (int group = 1; matrix.whole.inputs % group == 0; group *= 2) {
    const MatrixShape block = {1, group};
    if (tensors.HasShape(scales, {matrix.AsStored(GridOf(matrix.whole, block))})) return block;
  }
  return std::nullopt;
}

// The part of the whole matrix that each of these scales covers.
absl::StatusOr<MatrixShape> BlockOf(const MatrixTensors& tensors, const Quantization& quantization,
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

  if (fitting.empty()) {
    // transformers keeps one scale for the gate and one for the up matrix.
    if (matrix.is_half() && !matrix.transposed && tensors.HasShape(scales, {{2, 1}})) {
      return matrix.shape;
    }
    const bool has_groups = matrix.stored.codes != CodeType::kE4M3 || scales.HoldsExponents();
    if (const auto group = EvenGroupOf(tensors, matrix, scales); group && has_groups) return *group;
  }
  return Invalid(scales.name, " has the shape ", ShapeText(scales.tensor.entry.shape),
                 ", and quantization_config has ", fitting.empty() ? "no" : "more than one",
                 " weight_block_size or group_size to explain it");
}

}  // namespace

absl::Status SetScales(const MatrixTensors& tensors, const Quantization& quantization,
                       const Slab& scales, StoredMatrix& matrix) {
  if (!IsFloat(scales.dtype()) && !scales.HoldsExponents()) {
    return Invalid(scales.name, ": expected F32, BF16, F16, F8_E8M0 or U8, got ",
                   DTypeText(scales.dtype()));
  }
  EXPERTD_ASSIGN_OR_RETURN(matrix.stored.block, BlockOf(tensors, quantization, matrix, scales));
  matrix.stored.scale_type = scales.scale_type();
  matrix.scales = scales;
  return absl::OkStatus();
}

absl::Status SetScalesOf(Format format, const MatrixTensors& tensors, const Slab& scales,
                         StoredMatrix& matrix) {
  const FormatInfo info = InfoOf(format);
  if (matrix.whole.inputs % info.input_multiple != 0) {
    return Invalid(matrix.codes.name, ": ", FormatName(format), " needs a multiple of ",
                   info.input_multiple, " inputs, got ", matrix.whole.inputs);
  }
  if (scales.scale_type() != info.weights.scale_type) {
    return Invalid(scales.name, ": expected ", DTypeText(info.weights.scale_type),
                   info.weights.scale_type == DType::kF8E8M0 ? " or U8" : "", ", got ",
                   DTypeText(scales.dtype()));
  }
  matrix.stored = info.weights;
  matrix.scales = scales;
  return tensors.CheckShape(scales, {matrix.AsStored(GridOf(matrix.whole, info.weights.block))});
}

absl::Status CheckNoZeroPoints(const MatrixTensors& tensors) {
  const Suffixes suffixes = {"_zero_point"};
  if (!tensors.Has(suffixes)) return absl::OkStatus();
  EXPERTD_ASSIGN_OR_RETURN(const Slab points, tensors.Open(suffixes));
  EXPERTD_ASSIGN_OR_RETURN(const bool all_zero, points.IsAllZero());
  if (all_zero) return absl::OkStatus();
  return Invalid(points.name, ": floating-point codes with zero points are not supported");
}

}  // namespace expertd
