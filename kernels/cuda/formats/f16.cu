// F16 weights, which the tensor cores read as they are.
#include "kernels/cuda/arch/sm90/budgets.h"
#include "kernels/cuda/formats/define_format.cuh"
#include "kernels/cuda/gemm/mainloop_direct.cuh"

namespace expertd::gpu {
namespace {

struct F16Packer {
  static constexpr Format kFormat = Format::kF16;
  __device__ static void Pack(const PackSite& site) { site.CopySwizzled<std::uint16_t>(); }
};

struct F16Weights : DirectMainLoop<__half> {
  static constexpr TileShapes kTiles = kTilesFor16BitWeights;
};

}  // namespace

GpuFormat F16Format() { return DefineFormat<F16Packer, F16Weights>(); }

}  // namespace expertd::gpu
