// Matrices and vectors of floating-point numbers, with no scales.
#pragma once

#include "base/status.h"
#include "model/checkpoint/formats/stored_format.h"

namespace expertd::plain {

inline absl::Status Describe(const MatrixTensors& tensors, const Quantization& quantization,
                             StoredMatrix& matrix) {
  matrix.stored = {CodeTypeOf(matrix.codes.dtype()), matrix.whole};
  // Decompression works on single linear modules, so a stacked tensor may still hold codes.
  if (quantization.decompressed && !tensors.stacked()) {
    for (const char* spent : {"_scale", "_zero_point"}) {
      // Opening a tensor counts as using it.
      if (tensors.Has({spent})) EXPERTD_RETURN_IF_ERROR(tensors.Open({spent}).status());
    }
  }
  std::vector<Shape> shapes = {matrix.AsStored(matrix.whole)};
  if (matrix.is_vector) shapes.push_back({1, matrix.whole.outputs});  // As ERNIE's bias is.
  return tensors.CheckShape(matrix.codes, shapes);
}

inline StoredFormat Row() {
  return {.description = "BF16, F16 or F32",
          .code_suffixes = {""},
          .code_dtypes = {DType::kBF16, DType::kF16, DType::kF32},
          .describe = Describe};
}

}  // namespace expertd::plain
