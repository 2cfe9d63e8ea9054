// MXFP4 weights, decoded into registers, with BF16 activations.
#include "kernels/cuda/decoded_format.cuh"
#include "kernels/cuda/mxfp4_codes.cuh"
#include "kernels/cuda/products.cuh"

namespace expertd::gpu {
namespace {

// One thread's part of a block of weights.
struct Codes {
  __device__ void Load(const std::byte (*blocks)[BlockBytes(Format::kMxfp4)], int number) {
    const std::byte* block = blocks[number];
    const int thread = threadIdx.x % kWarpgroupSize;
    words = reinterpret_cast<const decltype(words)*>(block)[thread];
    scales = reinterpret_cast<const std::uint32_t*>(block + kMxfp4CodeBytes)[thread / 4];
  }

  // The operand of a step's product `k`.
  __device__ uint4 Decode(int k) const {
    return DecodeMxfp4(words.at[k], UnpackMxfp4Scales(scales, k / 2));
  }

  Packet<std::uint32_t, kProductsPerStep> words;
  std::uint32_t scales;
};

struct Mxfp4Format : DecodedFormat<Codes> {
  static constexpr Format kFormat = Format::kMxfp4;
  template <Tile kTile>
  using Multiplier = BlockMultiplier<Mxfp4Format, kTile>;
};

}  // namespace

void LaunchMxfp4Products(const Pass& pass, const ProductList& list, Chain& chain) {
  LaunchProducts<Mxfp4Format>(pass, list, chain);
}

}  // namespace expertd::gpu
