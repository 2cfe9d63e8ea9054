// One layer's weights on the device.
#pragma once

#include <array>
#include <cstddef>

#include "kernels/backend.h"
#include "kernels/cuda/common/arena.h"
#include "kernels/cuda/formats/gpu_format.h"

namespace expertd::gpu {

// The matrices of one GEMM.
struct GemmWeights {
  GpuFormat format;
  PackedShape shape;
  int count = 0;                   // 0 if the layer lacks the GEMM, or another shard has it.
  HeldMatrix* matrices = nullptr;  // A table on the device. The matrices lie outside the arena.
};

struct LayerWeights {
  // Takes room for all but the large matrices. A Loader fills it.
  LayerWeights(const Residency& residency, int layer, Arena& arena);

  // Null if the layer lacks it.
  float* operator[](Role role) const { return parameters.at(static_cast<int>(role)); }

  LayerSpec spec;
  ExpertRange experts;  // Those held.
  std::byte* router;
  float router_scale = 1;  // What the router's weights were divided by, to fit in F16.
  std::array<float*, kNumRoles> parameters = {};  // All but the router and its gain.
  PerGemm<GemmWeights> gemms;
};

}  // namespace expertd::gpu
