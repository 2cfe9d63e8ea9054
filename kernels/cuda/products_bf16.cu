// BF16 weights: squeezed, but for the matrices that would gain too little.
#include "kernels/cuda/decoded_format.cuh"
#include "kernels/cuda/plain_format.cuh"
#include "kernels/cuda/products.cuh"
#include "kernels/cuda/squeezed_codes.cuh"

namespace expertd::gpu {
namespace {

struct Bf16Format : DecodedFormat<SqueezedCodes> {
  static constexpr Format kFormat = Format::kBf16;
  using Unsqueezed = PlainFormat<Element>;
  template <Tile kTile>
  using Multiplier = BlockMultiplier<Bf16Format, kTile>;
};

}  // namespace

void LaunchBf16Products(const Pass& pass, const ProductList& list, Chain& chain) {
  LaunchProducts<Bf16Format>(pass, list, chain);
}

}  // namespace expertd::gpu
