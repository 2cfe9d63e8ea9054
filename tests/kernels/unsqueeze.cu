#include "tests/kernels/unsqueeze.h"

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/formats/bf16_squeezed.cuh"

namespace expertd::gpu {
namespace {

__global__ void UnsqueezeKernel(const std::byte* tiles, int tile_bytes, std::byte* plain_tiles) {
  using Subtile = std::byte[kSwizzledSubtileBytes];
  const std::int64_t tile = blockIdx.x;
  SqueezedDecoder codes;
  codes.Load(reinterpret_cast<const Subtile*>(tiles + tile * tile_bytes),
             threadIdx.x / kWarpgroupSize);
#pragma unroll
  for (int k = 0; k < kMmasPerKTile; ++k) {
    const uint4 operand = codes.Decode(k);
    const std::uint32_t registers[] = {operand.x, operand.y, operand.z, operand.w};
    for (int r = 0; r < 4; ++r) {
      const int row = threadIdx.x / kWarpSize * 16 + r % 2 * 8 + threadIdx.x % kWarpSize / 4;
      std::byte* chunk = plain_tiles + tile * kPlainTileBytes + SwizzledOffset(row, 2 * k + r / 2);
      reinterpret_cast<std::uint32_t*>(chunk)[threadIdx.x % 4] = registers[r];
    }
  }
}

}  // namespace

void LaunchUnsqueeze(const std::byte* tiles, int count, int tile_bytes, std::byte* plain_tiles,
                     LaunchChain& chain) {
  Launch(UnsqueezeKernel, {dim3(count), 2 * kWarpgroupSize}, chain, tiles, tile_bytes, plain_tiles);
}

}  // namespace expertd::gpu
