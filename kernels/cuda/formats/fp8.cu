// E4M3 weights, with E4M3 activations. The two formats differ only in where their scales go, and
// share their GEMM kernels.
#include "kernels/cuda/arch/sm90/budgets.h"
#include "kernels/cuda/formats/define_format.cuh"
#include "kernels/cuda/gemm/mainloop_fp8.cuh"

namespace expertd::gpu {
namespace {

// The gate rows of a weight tile lie within one block of the gate matrix, and so do its up rows.
struct Fp8BlockPacker {
  static constexpr Format kFormat = Format::kFp8Block;

  __device__ static void Pack(const PackSite& site) {
    site.CopySwizzled<std::uint8_t>();
    if (site.tile_scales != nullptr) site.tile_scales->of_half[site.half()] = site.scale();
  }
};

struct Fp8ChannelPacker {
  static constexpr Format kFormat = Format::kFp8Channel;

  __device__ static void Pack(const PackSite& site) {
    site.CopySwizzled<std::uint8_t>();
    if (site.tile_scales != nullptr) site.tile_scales->of_half[site.half()] = 1;
  }

  __device__ static float RowScale(const PackSite& site) { return site.scale(); }
};

struct Fp8Weights : Fp8MainLoop {
  static constexpr TileShapes kTiles = kTilesForFp8Activations;
};

}  // namespace

GpuFormat Fp8BlockFormat() { return DefineFormat<Fp8BlockPacker, Fp8Weights>(); }
GpuFormat Fp8ChannelFormat() { return DefineFormat<Fp8ChannelPacker, Fp8Weights>(); }

}  // namespace expertd::gpu
