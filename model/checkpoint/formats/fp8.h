// FP8 and MXFP8: E4M3 codes, and a scale for the whole matrix, for each output or for each block.
#pragma once

#include "base/status.h"
#include "model/checkpoint/formats/scales.h"

namespace expertd::fp8 {

inline absl::Status Describe(const MatrixTensors& tensors, const Quantization& quantization,
                             StoredMatrix& matrix) {
  matrix.stored = {.codes = CodeType::kE4M3,
                   .block = matrix.whole,
                   .fp8_activations = quantization.fp8_activations};
  EXPERTD_RETURN_IF_ERROR(tensors.CheckShape(matrix.codes, {matrix.AsStored(matrix.whole)}));
  const Suffixes suffixes = {"_scale",        "_scale_inv", "_scales",
                             "_weight_scale", ".scale",     ".qscale_weight"};
  // A model that was simply cast to FP8 has no scales, and its codes are its values.
  if (matrix.is_vector || (!quantization.declared && !tensors.Has(suffixes))) {
    return absl::OkStatus();
  }
  EXPERTD_ASSIGN_OR_RETURN(const Slab scales, tensors.Open(suffixes));
  EXPERTD_RETURN_IF_ERROR(SetScales(tensors, quantization, scales, matrix));
  return CheckNoZeroPoints(tensors);
}

inline StoredFormat Row() {
  return {.description = "F8_E4M3",
          .code_suffixes = {""},
          .code_dtypes = {DType::kF8E4M3},
          .methods = {"auto-round", "compressed-tensors", "fbgemm_fp8", "fp8", "modelopt", "mxfp8"},
          .describe = Describe};
}

}  // namespace expertd::fp8
