// How weights and activations lie in device memory.
//
// A row of activations is padded with zeros to a whole number of steps. An expert's gate and up
// matrices are interleaved into one, called "up" here. Each matrix is cut into blocks of 64 rows by
// one step, stored [block row][step], and a block is the very bytes that the product wants in
// shared memory, so that one bulk copy fetches it.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/layer_spec.h"
#include "kernels/weight_source.h"

namespace expertd::gpu {

inline constexpr int kStep = 64;  // Terms of the reduction.
inline constexpr int kStepBytes = 2 * kStep;
inline constexpr int kBlockRows = 64;
inline constexpr int kBlockBytes = kBlockRows * kStepBytes;

// Rows are permuted within each pair of block rows, so that the four sums that one thread holds for
// a token give neighbouring outputs: four of the down product, or two of the activation.
inline constexpr int kDownOutputsPerPair = 2 * kBlockRows;
inline constexpr int kUpOutputsPerPair = kBlockRows;

// The router's rows are padded with zeros to a multiple of this.
inline constexpr int kRouterRowMultiple = 64;

// The byte offset of a row's 16-byte chunk, in a block or a tile of activations. The swizzle
// spreads each column of chunks over all the banks of shared memory.
__host__ __device__ constexpr int SwizzledOffset(int row, int chunk) {
  return row * kStepBytes + (chunk ^ (row % 8)) * 16;
}

// The row of the packed matrix that computes `output` of a gate, up or down matrix.
__host__ __device__ constexpr int PackedRow(Role role, int output) {
  const bool down = role == Role::kDown;
  const int half = down ? output % 2 : static_cast<int>(role == Role::kUp);
  const int place = down ? output / 2 : output;
  const int pair = place / 64;
  const int warp = place / 16 % 4;
  const int lane_group = place / 2 % 8;
  const int block = place % 2;
  return (2 * pair + block) * kBlockRows + 16 * warp + 8 * half + lane_group;
}

struct PackedShape {
  int block_rows = 0;  // Even.
  int steps = 0;

  __host__ __device__ std::int64_t bytes() const {
    return std::int64_t{block_rows} * steps * kBlockBytes;
  }
};

// The padded sizes of one layer. Strides are in elements.
struct Geometry {
  explicit Geometry(const LayerSpec& spec)
      : x_stride(RoundUp(spec.hidden_size, kStep)),
        h_stride(RoundUp(spec.expert_width, kUpOutputsPerPair)),
        y_stride(RoundUp(spec.hidden_size, kDownOutputsPerPair)),
        up{.block_rows = h_stride / kUpOutputsPerPair * 2, .steps = x_stride / kStep},
        down{.block_rows = y_stride / kDownOutputsPerPair * 2, .steps = h_stride / kStep},
        router_rows(RoundUp(spec.num_experts, kRouterRowMultiple)),
        router_terms(spec.router_type == spec.compute_type ? 1 : 3) {}

  std::int64_t router_bytes() const {
    return std::int64_t{2} * router_terms * router_rows * x_stride;
  }
  // The up matrix, then the down matrix.
  __host__ __device__ std::int64_t expert_bytes() const { return up.bytes() + down.bytes(); }

  int x_stride;  // Inputs.
  int h_stride;  // Activations.
  int y_stride;  // Expert outputs.
  PackedShape up;
  PackedShape down;
  int router_rows;
  // A router wider than the compute type is held as a sum of matrices of that type, smallest first:
  // [router_terms, router_rows, x_stride].
  int router_terms;
};

}  // namespace expertd::gpu
