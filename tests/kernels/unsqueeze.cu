#include "tests/kernels/unsqueeze.h"

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/squeezed_codes.cuh"

namespace expertd::gpu {
namespace {

__global__ void UnsqueezeKernel(const std::byte* pairs, int pair_bytes, std::byte* plain_pairs) {
  using Block = std::byte[BlockBytes(Format::kBf16)];
  const std::int64_t pair = blockIdx.x;
  SqueezedCodes codes;
  codes.Load(reinterpret_cast<const Block*>(pairs + pair * pair_bytes),
             threadIdx.x / kWarpgroupSize);
#pragma unroll
  for (int k = 0; k < kProductsPerStep; ++k) {
    const uint4 operand = codes.Decode(k);
    const std::uint32_t registers[] = {operand.x, operand.y, operand.z, operand.w};
    for (int r = 0; r < 4; ++r) {
      const int row = threadIdx.x / kWarpSize * 16 + r % 2 * 8 + threadIdx.x % kWarpSize / 4;
      std::byte* chunk =
          plain_pairs + pair * PairBytes(Format::kBf16) + SwizzledOffset(row, 2 * k + r / 2);
      reinterpret_cast<std::uint32_t*>(chunk)[threadIdx.x % 4] = registers[r];
    }
  }
}

}  // namespace

void LaunchUnsqueeze(const std::byte* pairs, int count, int pair_bytes, std::byte* plain_pairs,
                     Chain& chain) {
  Launch(UnsqueezeKernel, {dim3(count), 2 * kWarpgroupSize}, chain, pairs, pair_bytes, plain_pairs);
}

}  // namespace expertd::gpu
