// The two stages that touch requests' own buffers: ingest and finalize. In both, a thread has one
// run of one token.
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/stages.h"

namespace expertd::gpu {
namespace {

constexpr int kThreads = 128;

dim3 GridFor(const RowMap& map, int columns) {
  return dim3(map.end_token - map.parts[0].first_token, CeilDiv(columns, kThreads * kRun));
}

struct Position {
  __device__ Position(const RowMap& map, int hidden_size)
      : token(map.parts[0].first_token + blockIdx.x),
        column((blockIdx.y * kThreads + threadIdx.x) * kRun) {
    int i = map.num_parts - 1;
    while (map.parts[i].first_token > token) --i;
    part = map.parts[i];
    index = std::int64_t{token - part.first_token} * hidden_size + column;
  }

  int token;
  int column;
  RowMap::Part part;
  std::int64_t index;  // Of the run in its part.
};

__global__ void IngestKernel(LayerSpec spec, int x_stride, const __grid_constant__ RowMap inputs,
                             std::uint16_t* x) {
  const Position at(inputs, spec.hidden_size);
  if (at.column >= x_stride) return;
  const FloatRun run = LoadRun(at.part.data, at.part.dtype, at.index, spec.hidden_size - at.column);
  StoreRun(run, x, spec.compute_type, std::int64_t{at.token} * x_stride + at.column, kRun);
}

// The weighted sum of one token's expert outputs, in the order of its slots.
template <typename Element>
__device__ FloatRun SumRoutes(const Pass& pass, int token, int column) {
  constexpr int kInFlight = 8;
  FloatRun sum = {};
  for (int first = 0; first < pass.top_k; first += kInFlight) {
    int rows[kInFlight];
    float weights[kInFlight];
    uint4 outputs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int slot = token * pass.top_k + min(first + i, pass.top_k - 1);
      rows[i] = first + i < pass.top_k ? pass.scratch.row_of_slot[slot] : -1;
      weights[i] = pass.scratch.weights[slot];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const std::uint16_t* y = pass.scratch.y + std::int64_t{rows[i]} * pass.geometry.y_stride;
      outputs[i] = rows[i] >= 0 ? __ldcs(reinterpret_cast<const uint4*>(y + column)) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (rows[i] < 0) continue;
      const auto y = reinterpret_cast<Packet<Element, kRun>&>(outputs[i]).template As<float>();
#pragma unroll
      for (int c = 0; c < kRun; ++c) sum.at[c] = fmaf(weights[i], y.at[c], sum.at[c]);
    }
  }
  return sum;
}

__global__ void __launch_bounds__(kThreads)
    FinalizeKernel(const __grid_constant__ Pass pass, const __grid_constant__ RowMap outputs) {
  const Position at(outputs, pass.spec.hidden_size);
  AwaitPreviousKernel();
  if (at.token == 0 && blockIdx.y == 0) {
    for (int e = threadIdx.x; e < pass.spec.num_experts; e += kThreads) {
      pass.scratch.slots_of_expert[e * kCounterStride] = 0;
    }
    if (threadIdx.x == 0) *pass.scratch.next_ticket = 0;
  }
  if (at.column >= pass.spec.hidden_size) return;
  const FloatRun sum = pass.spec.compute_type == DType::kF16
                           ? SumRoutes<__half>(pass, at.token, at.column)
                           : SumRoutes<__nv_bfloat16>(pass, at.token, at.column);
  StoreRun(sum, at.part.data, at.part.dtype, at.index, pass.spec.hidden_size - at.column);
}

}  // namespace

cudaError_t LaunchIngest(const LayerSpec& spec, const RowMap& inputs, std::uint16_t* x,
                         cudaStream_t stream) {
  const int x_stride = Geometry(spec).x_stride;
  return Launch(IngestKernel, {.grid = GridFor(inputs, x_stride), .threads = kThreads}, stream,
                spec, x_stride, inputs, x);
}

cudaError_t LaunchFinalize(const Pass& pass, const RowMap& outputs, cudaStream_t stream) {
  const LaunchShape shape = {.grid = GridFor(outputs, pass.spec.hidden_size),
                             .threads = kThreads,
                             .overlap_previous = true};
  return Launch(FinalizeKernel, shape, stream, pass, outputs);
}

}  // namespace expertd::gpu
