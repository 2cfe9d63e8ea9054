// RMS norms, the shared expert's gate and FP8 quantisation. A CTA has one row, in registers. Its
// size depends on the row's width alone, and so does the order of its sums.
#include "kernels/activation.h"
#include "kernels/cuda/arch/sm90/dependent_launch.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/rows/fp8_quantizer.cuh"
#include "kernels/cuda/rows/rows.h"

namespace expertd::gpu {
namespace {

constexpr int kPacketsPerThread = 4;
constexpr int kMaxThreads = kMaxHiddenSize / kPacketSize / kPacketsPerThread;

__device__ float CtaSum(float value) {
  __shared__ float warps[kMaxThreads / kWarpSize];
  value = WarpSum(value);
  __syncthreads();
  if (threadIdx.x % kWarpSize == 0) warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  const int lane = threadIdx.x % kWarpSize;
  return WarpSum(lane < blockDim.x / kWarpSize ? warps[lane] : 0);
}

// By a whole warp, of which only the lanes with `exists` store.
__device__ void Quantize(const FloatPacket& values, const Matrix& target, std::int64_t index,
                         bool exists) {
  const auto quantizer = Fp8Quantizer::OfLanes(values);
  if (!exists) return;
  *reinterpret_cast<Packet<__nv_fp8_e4m3, kPacketSize>*>(target.data + index) =
      quantizer.Quantize(values);
  if (index % kFp8Group == 0) target.group_scales[index / kFp8Group] = quantizer.scale();
}

template <typename Element>
__global__ void __launch_bounds__(kMaxThreads)
    PrepareKernel(const __grid_constant__ Preparation work) {
  using Elements = Packet<Element, kPacketSize>;
  ReleaseNextKernel();
  AwaitPreviousKernel();
  const int width = work.rows.width;
  const int stride = StrideOf(width);
  const std::int64_t first = std::int64_t{blockIdx.x} * stride;
  Elements* row = reinterpret_cast<Elements*>(work.rows.data) + first / kPacketSize;
  Elements packets[kPacketsPerThread];
  // Calls `visit(packet, column)`.
  const auto for_each_packet = [&](const auto& visit) {
#pragma unroll
    for (int i = 0; i < kPacketsPerThread; ++i) {
      visit(packets[i], (i * blockDim.x + threadIdx.x) * kPacketSize);
    }
  };
  // The row's dot product with `vector`, or with itself if that is null.
  const auto dot = [&](const float* vector) {
    float sum = 0;
    for_each_packet([&](const Elements& packet, int column) {
      FloatPacket own = packet.template As<float>();
      if constexpr (std::is_same_v<Element, __half>) {
        for (float& value : own.at) value *= work.rows.row_scales[blockIdx.x];
      }
      const FloatPacket other =
          vector == nullptr ? own : LoadPacket(vector + column, width - column);
#pragma unroll
      for (int c = 0; c < kPacketSize; ++c) sum = fmaf(own.at[c], other.at[c], sum);
    });
    return CtaSum(sum);
  };
  for_each_packet([&](Elements& packet, int column) {
    packet = column < stride ? row[column / kPacketSize] : Elements{};
  });

  if (work.norm.enabled) {
    const float factor = rsqrtf(dot(nullptr) / static_cast<float>(width) + work.norm.epsilon);
    if (work.inverse_rms != nullptr) {
      if (threadIdx.x == 0) work.inverse_rms[blockIdx.x] = factor;
    } else {
      for_each_packet([&](Elements& packet, int column) {
        FloatPacket values = packet.template As<float>();
        for (float& value : values.at) value *= factor;
        if (work.gain != nullptr) {
          MultiplyBy(values, LoadPacket(work.gain + column, width - column));
        }
        packet = values.As<Element>();
        if (column < stride) row[column / kPacketSize] = packet;
      });
    }
  }
  if (work.gates != nullptr) {
    const float logit = dot(work.gate_weights);
    if (threadIdx.x == 0) work.gates[blockIdx.x] = TimesSigmoid(1, logit);
  }
  if (work.quantized.data == nullptr) return;
  for_each_packet([&](const Elements& packet, int column) {
    constexpr int kWarpColumns = kWarpSize * kPacketSize;
    const int warps_first_column = column / kWarpColumns * kWarpColumns;
    if (warps_first_column >= stride) return;
    Quantize(packet.template As<float>(), work.quantized, first + column, column < stride);
  });
}

}  // namespace

void LaunchPrepare(const Preparation& work, int tokens, LaunchChain& chain) {
  if (!work.norm.enabled && work.gates == nullptr && work.quantized.data == nullptr) return;
  const int threads =
      RoundUp(StrideOf(work.rows.width) / kPacketSize / kPacketsPerThread, kWarpSize);
  WithElement(work.rows.dtype, [&]<typename Element>(Element) {
    Launch(PrepareKernel<Element>, {dim3(tokens), threads}, chain, work);
  });
}

}  // namespace expertd::gpu
