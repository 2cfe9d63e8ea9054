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

inline constexpr int kMaxPanelWidth = 128;

// The outputs in one panel.
int PanelWidth();

// Such as "AVX2".
const char* SimdTarget();

// In U8, a byte holds an E2M1 code for each vector, the first in its low nibble.
struct Panel {
  DType dtype = DType::kBF16;
  const void* codes = nullptr;
  // [groups of inputs, PanelWidth()]: F32 for each 128 in F8_E4M3, BF16 for each 32 in U8.
  const void* scales = nullptr;
  int inputs = 0;
};

// Writes the panel's products with each of `rows` to `sums` [rows, PanelWidth()].
void MultiplyPanel(const Panel& panel, std::span<const float* const> rows, float* sums);

}  // namespace expertd::cpu
