// BF16 weights. They are packed as they are, and then squeezed (bf16_squeeze.h) unless that would
// gain too little.
#include "kernels/cuda/arch/sm90/budgets.h"
#include "kernels/cuda/formats/bf16_squeezed.cuh"
#include "kernels/cuda/formats/define_format.cuh"
#include "kernels/cuda/gemm/mainloop_decoded.cuh"
#include "kernels/cuda/gemm/mainloop_direct.cuh"

namespace expertd::gpu {
namespace {

struct Bf16Packer {
  static constexpr Format kFormat = Format::kBf16;
  __device__ static void Pack(const PackSite& site) { site.CopySwizzled<std::uint16_t>(); }
};

struct Bf16Weights : DecodedMainLoop<SqueezedDecoder> {
  using Unsqueezed = DirectMainLoop<Input>;
  static constexpr TileShapes kTiles = kTilesFor16BitWeights;
};

}  // namespace

GpuFormat Bf16Format() {
  GpuFormat format = DefineFormat<Bf16Packer, Bf16Weights>();
  format.sizes.min_tile_bytes = kLeastSqueezedBytes;
  return format;
}

}  // namespace expertd::gpu
