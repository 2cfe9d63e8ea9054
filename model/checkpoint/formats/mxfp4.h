// MXFP4: E2M1 codes, two to a byte, and a power of two for each 32 inputs.
#pragma once

#include "base/status.h"
#include "model/checkpoint/formats/scales.h"

namespace expertd::mxfp4 {

inline absl::Status Describe(const MatrixTensors& tensors, const Quantization& /*quantization*/,
                             StoredMatrix& matrix) {
  constexpr int kGroup = InfoOf(Format::kMxfp4).weights.block.inputs;
  matrix.transposed = false;  // Even in families whose plain tensors are.
  EXPERTD_ASSIGN_OR_RETURN(const Slab scales, tensors.Open({"_scale", "_scales", "_scale_inv",
                                                            "_weight_scale", ".scale"}));
  EXPERTD_RETURN_IF_ERROR(SetScalesOf(Format::kMxfp4, tensors, scales, matrix));
  const auto [outputs, inputs] = matrix.whole;
  return tensors.CheckShape(matrix.codes,
                            {{outputs, inputs / 2}, {outputs, inputs / kGroup, kGroup / 2}});
}

inline StoredFormat Row() {
  return {.description = "MXFP4",
          .code_suffixes = {"", "_blocks", "_packed"},
          .code_dtypes = {DType::kU8, DType::kI8},  // The second is DeepSeek-V4's.
          .methods = {"auto-round", "compressed-tensors", "fbgemm_fp8", "fp8", "modelopt", "mxfp4"},
          .describe = Describe};
}

}  // namespace expertd::mxfp4
