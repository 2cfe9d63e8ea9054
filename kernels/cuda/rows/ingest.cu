// Reads rows of any type, wherever they lie, into the form that the GEMMs take.
#include <algorithm>

#include "kernels/cuda/arch/sm90/dependent_launch.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/packet.cuh"
#include "kernels/cuda/common/warp.cuh"
#include "kernels/cuda/rows/mapped_row.cuh"
#include "kernels/row_scale.h"

namespace expertd::gpu {
namespace {

constexpr int kIngestThreads = 128;
constexpr int kMaxScaleThreads = 512;

// Zeros past the row's end.
__device__ FloatPacket LoadInput(const RowMap& inputs, const MappedRow& row, int column) {
  const int count = inputs.width - column;
  if (row.part.dtype != DType::kF8E4M3) {
    return LoadFloats(row.part.data, row.part.dtype, row.first + column, count);
  }
  if (count <= 0) return {};
  const auto* codes = reinterpret_cast<const __nv_fp8_e4m3*>(row.part.data);
  const int first_group = (row.token - row.part.first_token) * CeilDiv(inputs.width, kFp8Group);
  const float scale = row.part.scales[first_group + column / kFp8Group];
  FloatPacket values = LoadPacket(codes + row.first + column, count).As<float>();
  for (float& value : values.at) value *= scale;
  return values;
}

// A thread has one packet of one token.
__global__ void IngestKernel(const __grid_constant__ RowMap inputs, void* target, DType dtype,
                             int stride) {
  AwaitPreviousKernel();
  const MappedRow row(inputs);
  const int column = (blockIdx.y * kIngestThreads + threadIdx.x) * kPacketSize;
  if (column >= stride) return;
  StoreFloats(LoadInput(inputs, row, column), target, dtype,
              std::int64_t{row.token} * stride + column, kPacketSize);
}

// A CTA has one row. A thread keeps its first packet in registers, and reads any others twice.
__global__ void __launch_bounds__(kMaxScaleThreads)
    ScaleRowsKernel(const __grid_constant__ RowMap inputs, Matrix target) {
  __shared__ float warp_maxima[kMaxScaleThreads / kWarpSize];
  ReleaseNextKernel();
  const MappedRow row(inputs);
  const int stride = StrideOf(target.width);
  const int first_column = threadIdx.x * kPacketSize;
  const int column_step = blockDim.x * kPacketSize;
  AwaitPreviousKernel();
  const FloatPacket first_values = LoadInput(inputs, row, first_column);
  const auto values_at = [&](int column) {
    return column == first_column ? first_values : LoadInput(inputs, row, column);
  };

  float largest = 0;
  for (int column = first_column; column < stride; column += column_step) {
    largest = fmaxf(largest, LargestMagnitude(values_at(column)));
  }
  largest = MaxOverLanes(largest);
  if (threadIdx.x % kWarpSize == 0) warp_maxima[threadIdx.x / kWarpSize] = largest;
  __syncthreads();
  for (int warp = 0; warp < blockDim.x / kWarpSize; ++warp) {
    largest = fmaxf(largest, warp_maxima[warp]);
  }

  const RowScale scale(largest);
  if (threadIdx.x == 0) target.row_scales[row.token] = scale.value;
  for (int column = first_column; column < stride; column += column_step) {
    FloatPacket values = values_at(column);
    for (float& value : values.at) value *= scale.inverse;
    StoreFloats(values, target.data, DType::kF16, std::int64_t{row.token} * stride + column,
                kPacketSize);
  }
}

}  // namespace

void LaunchIngest(const RowMap& inputs, void* target, DType dtype, int stride, LaunchChain& chain) {
  const dim3 grid(inputs.tokens(), CeilDiv(stride, kIngestThreads * kPacketSize));
  Launch(IngestKernel, {grid, kIngestThreads}, chain, inputs, target, dtype, stride);
}

void LaunchScaleRows(const RowMap& inputs, const Matrix& target, LaunchChain& chain) {
  const int threads = RoundUp(StrideOf(target.width) / kPacketSize, kWarpSize);
  Launch(ScaleRowsKernel, {dim3(inputs.tokens()), std::min(threads, int{kMaxScaleThreads})}, chain,
         inputs, target);
}

}  // namespace expertd::gpu
