#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/packet.cuh"
#include "kernels/cuda/routing/routing.h"

namespace expertd::gpu {
namespace {

constexpr int kThreads = 128;

// blockIdx.x is the expert, and a thread has one packet of its row. Each term takes what the larger
// ones left over.
__global__ void PackRouterKernel(RouterLayout layout, DType dtype, int inputs, const float* router,
                                 std::byte* packed) {
  constexpr int kBytes = RouterLayout::kElementBytes;
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kPacketSize;
  if (column >= inputs) return;
  FloatPacket rest = LoadPacket(router + blockIdx.x * inputs + column, inputs - column);
  for (int term = layout.terms - 1; term >= 0; --term) {
    const int index = layout.OffsetOf(term, blockIdx.x, column * kBytes) / kBytes;
    StoreFloats(rest, packed, dtype, index, kPacketSize);
    const FloatPacket held = LoadFloats(packed, dtype, index, kPacketSize);
#pragma unroll
    for (int i = 0; i < kPacketSize; ++i) rest.at[i] -= held.at[i];
  }
}

}  // namespace

void LaunchPackRouter(const LayerSpec& spec, const float* router, std::byte* packed,
                      LaunchChain& chain) {
  const dim3 grid(spec.num_experts, CeilDiv(spec.hidden_size, kThreads * kPacketSize));
  Launch(PackRouterKernel, {grid, kThreads}, chain, RouterLayout(spec), spec.compute_type,
         spec.hidden_size, router, packed);
}

}  // namespace expertd::gpu
