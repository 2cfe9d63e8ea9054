// Matrix products on the CPU, in the widest SIMD instructions that it has.
//
// A matrix is packed into panels [inputs, PanelWidth()]: outputs lie across the lanes of two
// vectors. Each output is then one chain of multiply-adds in the order of its inputs, so its bits
// depend on neither the batch nor the threads.
#pragma once

#include <cstdint>
#include <span>

#include "expertd/tensor.h"

namespace expertd::cpu {

// The outputs in one panel.
int PanelWidth();

// Such as "AVX2".
const char* SimdTarget();

struct Panel {
  DType dtype = DType::kBF16;
  const void* weights = nullptr;
  int inputs = 0;
};

// For each row r, writes the panel's products with rows[r] at `out + r * stride`. With `swiglu` the
// panel's two halves are gate and up, and the PanelWidth() / 2 activations are written instead.
void MultiplyPanel(const Panel& panel, std::span<const float* const> rows, bool swiglu, float* out,
                   std::int64_t stride);

}  // namespace expertd::cpu
