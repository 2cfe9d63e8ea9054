// How the router's weights lie in device memory.
#pragma once

#include <cstdint>

#include "kernels/cuda/common/matrix.h"
#include "kernels/cuda/common/swizzle.h"

namespace expertd::gpu {

// `terms` matrices [rows, stride] in the compute type. A router that is wider than that type is
// held as the sum of three, smallest first.
struct RouterLayout {
  static constexpr int kRowMultiple = 64;
  static constexpr int kElementBytes = 2;
  // Rows are interleaved in groups, 32 bytes at a time, so that what a warp loads for one MMA is
  // contiguous.
  static constexpr int kGroupRows = 8;
  static constexpr int kGroupMmaBytes = kGroupRows * kMmaKBytes;

  explicit RouterLayout(const LayerSpec& spec)
      : terms(spec.held_router_type() == spec.compute_type ? 1 : 3),
        rows(RoundUp(spec.num_experts, kRowMultiple)),
        stride(StrideOf(spec.hidden_size)) {}

  constexpr int row_bytes() const { return kElementBytes * stride; }
  std::int64_t bytes() const { return std::int64_t{terms} * rows * row_bytes(); }

  constexpr int OffsetOf(int term, int row, int byte) const {
    const int group_start = (term * rows + row / kGroupRows * kGroupRows) * row_bytes();
    return group_start + byte / kMmaKBytes * kGroupMmaBytes + row % kGroupRows * kMmaKBytes +
           byte % kMmaKBytes;
  }

  int terms;
  int rows;
  int stride;
};

}  // namespace expertd::gpu
