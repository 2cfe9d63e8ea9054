// Matrices and vectors of floating-point numbers, with no scales.
#pragma once

#include "model/checkpoint/formats/stored_format.h"

namespace expertd::plain {

inline absl::Status Describe(const MatrixTensors& tensors, const Quantization& /*quantization*/,
                             StoredMatrix& matrix) {
  matrix.stored = {CodeTypeOf(matrix.codes.dtype()), matrix.whole};
  return tensors.CheckShape(matrix.codes, {matrix.AsStored(matrix.whole)});
}

inline StoredFormat Row() {
  return {.description = "BF16, F16 or F32",
          .code_suffixes = {""},
          .code_dtypes = {DType::kBF16, DType::kF16, DType::kF32},
          .describe = Describe};
}

}  // namespace expertd::plain
