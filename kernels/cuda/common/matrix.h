// How activations lie in device memory.
#pragma once

#include <cstddef>

#include "model/formats.h"

namespace expertd::gpu {

// The elements from one row to the next: whole k-tiles and whole FP8 scale groups, in any type.
constexpr int StrideOf(int width) { return RoundUp(width, kFp8Group); }

// Rows [n, StrideOf(width)], padded with finite values as far as any GEMM reads them.
struct Matrix {
  std::byte* data = nullptr;
  int width = 0;
  DType dtype = DType::kBF16;
  float* group_scales = nullptr;  // For E4M3: one for each kFp8Group elements.
  float* row_scales = nullptr;    // For F16: a RowScale's value for each row.
};

}  // namespace expertd::gpu
