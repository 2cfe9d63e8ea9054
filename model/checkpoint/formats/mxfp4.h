// MXFP4: E2M1 codes, two to a byte, and a power of two for each 32 inputs.
#pragma once

#include "base/status.h"
#include "model/checkpoint/formats/stored_format.h"
#include "tensor/dtype.h"

namespace expertd::mxfp4 {

inline absl::Status Describe(const MatrixTensors& tensors, const Quantization& /*quantization*/,
                             StoredMatrix& matrix) {
  constexpr FormatInfo kInfo = InfoOf(Format::kMxfp4);
  constexpr int kGroup = kInfo.weights.block.inputs;
  const auto [outputs, inputs] = matrix.whole;
  if (inputs % kGroup != 0) {
    return Invalid(matrix.codes.name, ": MXFP4 needs a multiple of 32 inputs, got ", inputs);
  }
  matrix.transposed = false;  // Even in families whose plain tensors are.
  matrix.stored = kInfo.weights;
  matrix.max_scale = kInfo.max_scale;
  const int groups = inputs / kGroup;
  EXPERTD_RETURN_IF_ERROR(
      tensors.CheckShape(matrix.codes, {{outputs, inputs / 2}, {outputs, groups, kGroup / 2}}));

  EXPERTD_ASSIGN_OR_RETURN(const Slab scales,
                           tensors.Open({"_scale", "_scales", "_scale_inv", "_weight_scale"}));
  if (!scales.HoldsExponents()) {
    return Invalid(scales.name, ": expected F8_E8M0 or U8, got ", DTypeText(scales.dtype()));
  }
  matrix.scales = scales;
  return tensors.CheckShape(scales, {{outputs, groups}});
}

inline StoredFormat Row() {
  return {.description = "MXFP4 in U8",
          .code_suffixes = {"", "_blocks", "_packed"},
          .code_dtypes = {InfoOf(CodeType::kE2M1).storage},
          .methods = {"compressed-tensors", "fbgemm_fp8", "fp8", "modelopt", "mxfp4"},
          .describe = Describe};
}

}  // namespace expertd::mxfp4
