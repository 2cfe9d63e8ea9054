#include <algorithm>

#include "bench/ceilings.h"
#include "bench/gpu_timer.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/wgmma.cuh"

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
constexpr int kSteps = 1000;
constexpr int kWidth = gpu::kMaxProductWidth;

// Multiplies the same operands in shared memory again and again. They are random, since zeros
// would draw less power and run faster.
template <typename Element>
__global__ void __launch_bounds__(kGroups* gpu::kWarpgroupSize, 1)
    MultiplyKernel(int steps, float* unused) {
  constexpr int kTerms = gpu::kStepBytes / sizeof(Element);
  __shared__ __align__(1024) Element rows[gpu::kPairRows + kWidth][kTerms];
  for (unsigned i = threadIdx.x; i < sizeof rows / sizeof(Element); i += blockDim.x) {
    rows[i / kTerms][i % kTerms] = Element(static_cast<int>(i * i * 0x9E3779B9U) * 0x1p-30F);
  }
  gpu::FenceAsyncProxy();
  __syncthreads();
  gpu::Accumulator sums[2];
  __builtin_assume(steps > 0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    gpu::StartProducts<Element, kWidth>(sums, rows[0], rows[gpu::kPairRows], step > 0);
    gpu::AwaitProducts<1>();
  }
  gpu::AwaitProducts<0>();
  for (gpu::Accumulator& block : sums) gpu::PinAccumulator(block);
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
  const double flops = 2.0 * sm_count * kGroups * kSteps * gpu::kPairRows * kWidth *
                       gpu::kStepBytes / sizeof(Element);
  return BestRate(flops, [&] {
    gpu::Chain chain;
    gpu::Launch(MultiplyKernel<Element>, {dim3(sm_count), kGroups * gpu::kWarpgroupSize}, chain,
                kSteps, nullptr);
    return chain.error;
  });
}

}  // namespace

cudaError_t ReadZeros(std::byte* zeros, std::int64_t bytes, cudaStream_t stream) {
  gpu::Chain chain = {.stream = stream};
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
