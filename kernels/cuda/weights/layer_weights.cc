#include "kernels/cuda/weights/layer_weights.h"

namespace expertd::gpu {

LayerWeights::LayerWeights(const Residency& residency, int layer, Arena& arena)
    : spec(residency.OwnSpec(layer)),
      experts(residency.experts),
      router(arena.Take(RouterLayout(spec).bytes())) {
  for (int number = static_cast<int>(Role::kRouterBias); number < kNumRoles; ++number) {
    parameters.at(number) = arena.Take<float>(ShapeOf(spec, static_cast<Role>(number)).elements());
  }
  for (const Gemm gemm : kGemms) {
    const GpuFormat format = GpuFormatOf(residency.layers.at(layer)[gemm]);
    const int count = residency.CountOf(gemm);
    gemms[gemm] = {.format = format,
                   .shape = PackedShape(SpecOf(spec, gemm), format.sizes, residency.squeezes),
                   .count = count,
                   .matrices = arena.Take<HeldMatrix>(count)};
  }
}

}  // namespace expertd::gpu
