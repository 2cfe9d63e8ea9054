#include <cuda_bf16.h>

#include <algorithm>

#include "bench/ceilings.h"
#include "bench/gpu_timer.h"
#include "kernels/cuda/arch/sm90/tma.cuh"
#include "kernels/cuda/arch/sm90/wgmma.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/gemm/weight_layout.h"

namespace expertd {
namespace {

constexpr int kReadThreads = 256;
constexpr int kReadsPerThread = 8;

__global__ void ReadKernel(uint4* zeros) {
  const uint4* first =
      zeros + std::int64_t{blockIdx.x} * kReadThreads * kReadsPerThread + threadIdx.x;
  unsigned any = 0;
#pragma unroll
  for (int i = 0; i < kReadsPerThread; ++i) {
    const uint4 value = first[i * kReadThreads];
    any |= value.x | value.y | value.z | value.w;
  }
  if (any != 0) zeros->x = any;
}

constexpr int kGroups = 2;
constexpr int kKTiles = 1000;
constexpr int kWidth = gpu::kMaxMmaWidth;

// Multiplies the same operands in shared memory again and again. They are random, since zeros
// would draw less power and run faster.
template <typename Element>
__global__ void __launch_bounds__(kGroups* gpu::kWarpgroupSize, 1)
    MultiplyKernel(int k_tiles, float* unused) {
  constexpr int kInputs = gpu::kKTileBytes / sizeof(Element);
  __shared__ __align__(1024) Element rows[gpu::kPanelRows + kWidth][kInputs];
  for (unsigned i = threadIdx.x; i < sizeof rows / sizeof(Element); i += blockDim.x) {
    rows[i / kInputs][i % kInputs] = Element(static_cast<int>(i * i * 0x9E3779B9U) * 0x1p-30F);
  }
  gpu::FenceAsyncProxy();
  __syncthreads();
  gpu::Accumulator sums[2];
  __builtin_assume(k_tiles > 0);
#pragma unroll 1
  for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
    gpu::WgmmaKTile<Element, kWidth>(sums, rows[0], rows[gpu::kPanelRows], k_tile > 0);
    gpu::WgmmaWait<1>();
  }
  gpu::WgmmaWait<0>();
  for (gpu::Accumulator& d : sums) gpu::FenceAccumulator(d);
  if (unused != nullptr) *unused = sums[0].at[0][0][0] + sums[1].at[0][0][0];
}

template <typename Enqueuer>
absl::StatusOr<double> BestRate(double amount, const Enqueuer& enqueue) {
  double best = 0;
  for (int trial = 0; trial < 5; ++trial) {
    EXPERTD_ASSIGN_OR_RETURN(const double us, TimeOnGpu(nullptr, enqueue));
    best = std::max(best, amount / us);
  }
  return best;
}

template <typename Element>
absl::StatusOr<double> MultiplyRate() {
  int sm_count = 0;
  cudaDeviceGetAttribute(&sm_count, cudaDevAttrMultiProcessorCount, 0);
  const double flops = 2.0 * sm_count * kGroups * kKTiles * gpu::kPanelRows * kWidth *
                       gpu::kKTileBytes / sizeof(Element);
  return BestRate(flops, [&] {
    gpu::LaunchChain chain;
    gpu::Launch(MultiplyKernel<Element>, {dim3(sm_count), kGroups * gpu::kWarpgroupSize}, chain,
                kKTiles, nullptr);
    return chain.error;
  });
}

}  // namespace

cudaError_t ReadZeros(std::byte* zeros, std::int64_t bytes, cudaStream_t stream) {
  gpu::LaunchChain chain = {.stream = stream};
  const dim3 grid(bytes / sizeof(uint4) / kReadThreads / kReadsPerThread);
  gpu::Launch(ReadKernel, {grid, kReadThreads}, chain, reinterpret_cast<uint4*>(zeros));
  return chain.error;
}

absl::StatusOr<Ceilings> MeasureCeilings() {
  constexpr std::int64_t kBytes = std::int64_t{2} << 30;
  EXPERTD_ASSIGN_OR_RETURN(const gpu::DeviceMemory zeros, gpu::AllocateDevice(kBytes, nullptr));
  Ceilings ceilings;
  EXPERTD_ASSIGN_OR_RETURN(
      ceilings.bytes, BestRate(kBytes, [&] { return ReadZeros(zeros.get(), kBytes, nullptr); }));
  EXPERTD_ASSIGN_OR_RETURN(ceilings.flops, MultiplyRate<__nv_bfloat16>());
  EXPERTD_ASSIGN_OR_RETURN(ceilings.fp8_flops, MultiplyRate<__nv_fp8_e4m3>());
  return ceilings;
}

}  // namespace expertd
