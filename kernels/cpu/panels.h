// The inner loop of a GEMM on the CPU, in the widest SIMD instructions that it has.
//
// A matrix is packed into panels [inputs, PanelWidth()]: outputs lie across the lanes of two
// vectors. Each output is then one chain of multiply-adds in the order of its inputs, so its bits
// depend on neither the batch nor the threads. With 4-bit codes there is a chain for each group of
// inputs, and one over the groups.
#pragma once

#include <cstddef>
#include <span>

#include "model/formats.h"

namespace expertd::cpu {

inline constexpr int kMaxPanelWidth = 128;

// A scale that covers more inputs is repeated, so that the inner loop has a bounded length.
inline constexpr int kMaxScaleGroup = 128;

// The rows in one call of MultiplyPanels.
inline constexpr int kMaxRows = 48;

// The outputs in one panel.
int PanelWidth();

// Such as "AVX2".
const char* SimdTarget();

struct PanelType {
  int scale_groups() const { return encoding.quantized() ? CeilDiv(inputs, group) : 0; }

  Encoding encoding;
  int inputs = 0;
  int group = 0;  // The inputs that share a scale.
};

struct Panel {
  PanelType type;
  const std::byte* codes = nullptr;
  const std::byte* scales = nullptr;  // [scale_groups(), PanelWidth()] of ScaleBytesOf(type) each.
};

int ScaleBytesOf(const PanelType& type);

// One output of a matrix. The last two have an element for each group of inputs.
struct OutputWeights {
  const std::byte* codes = nullptr;
  const float* scales = nullptr;
  const std::int8_t* zero_points = nullptr;
};

// Writes it into `lane` of a zeroed panel.
void PackOutput(const PanelType& type, const OutputWeights& output, int lane, std::byte* codes,
                std::byte* scales);

// A lone row's two sums would each wait for their last multiply-add, so it takes several panels.
inline constexpr int kPanelsForOneRow = 2;

// Writes the products of each panel with each of `rows` to `sums` [panels, rows, PanelWidth()].
// There is one panel or, for one row, kPanelsForOneRow that follow each other in memory.
void MultiplyPanels(std::span<const Panel> panels, std::span<const float* const> rows, float* sums);

}  // namespace expertd::cpu
