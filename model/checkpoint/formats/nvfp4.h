// NVFP4: E2M1 codes, two to a byte, an E4M3 scale for each 16 inputs, and one for the matrix.
#pragma once

#include "base/status.h"
#include "model/checkpoint/formats/scales.h"
#include "tensor/dtype.h"

namespace expertd::nvfp4 {

inline absl::Status DescribeTensorScale(const MatrixTensors& tensors, StoredMatrix& matrix) {
  // ModelOpt multiplies by it, and compressed-tensors divides.
  const Suffixes factors = {"_scale_2", "_weight_scale_2"};
  const bool divides = !tensors.Has(factors);
  EXPERTD_ASSIGN_OR_RETURN(Slab scale, tensors.Open(divides ? Suffixes{"_global_scale"} : factors));
  if (!IsFloat(scale.dtype())) {
    return Invalid(scale.name, ": expected F32, BF16 or F16, got ", DTypeText(scale.dtype()));
  }
  const std::int64_t size = SizeOf(scale.dtype());
  if (matrix.is_half() && tensors.HasShape(scale, {{2}, {2, 1}})) {  // The gate's, and then up's.
    if (matrix.first_output > 0) scale.first_byte += size;
  } else if (scale.tensor.entry.bytes != size) {
    EXPERTD_RETURN_IF_ERROR(tensors.CheckShape(scale, {{}, {1}, {1, 1}}));
  }
  scale.bytes = size;
  matrix.tensor_scale = {scale, divides};
  return absl::OkStatus();
}

inline absl::Status Describe(const MatrixTensors& tensors, const Quantization& /*quantization*/,
                             StoredMatrix& matrix) {
  EXPERTD_ASSIGN_OR_RETURN(const Slab scales, tensors.Open({"_scale", "_weight_scale"}));
  const auto [outputs, inputs] = matrix.whole;
  // ModelOpt packs stacked experts along their inputs, and then transposes the bytes back.
  constexpr int kGroup = InfoOf(Format::kNvfp4).weights.block.inputs;
  matrix.transposed = tensors.stacked() && tensors.HasShape(scales, {{inputs / kGroup, outputs}}) &&
                      tensors.HasShape(matrix.codes, {{inputs / 2, outputs}});
  EXPERTD_RETURN_IF_ERROR(SetScalesOf(Format::kNvfp4, tensors, scales, matrix));
  EXPERTD_RETURN_IF_ERROR(
      tensors.CheckShape(matrix.codes, {matrix.AsStored({outputs, inputs / 2})}));
  EXPERTD_RETURN_IF_ERROR(CheckNoZeroPoints(tensors));
  return DescribeTensorScale(tensors, matrix);
}

inline StoredFormat Row() {
  return {.description = "NVFP4",
          .code_suffixes = {"", "_packed"},
          .code_dtypes = {DType::kU8},
          .telltale_suffixes = {"_scale_2", "_weight_scale_2", "_global_scale"},
          .methods = {"auto-round", "compressed-tensors", "modelopt"},
          .describe = Describe};
}

}  // namespace expertd::nvfp4
