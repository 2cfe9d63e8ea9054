// Where a layer's weights and a batch's intermediate results lie on the device.
#pragma once

#include <array>
#include <cstddef>

#include "kernels/backend.h"
#include "kernels/cuda/arena.h"
#include "kernels/cuda/stages.h"

namespace expertd::gpu {

struct DeviceLayer {
  DeviceLayer(const Residency& residency, int layer, Arena& arena);

  // Null if the layer lacks it.
  float* operator[](Role role) const { return parameters.at(static_cast<int>(role)); }

  std::byte* router;
  float router_scale = 1;  // What the router's weights were divided by, to fit in F16.
  std::array<float*, kNumRoles> parameters = {};  // All but the router and its gain.
  PerGemm<PackedShape> shapes;
  PerGemm<HeldMatrix*> matrices;  // Tables on the device. The matrices lie outside the arena.
};

// Rows as a product writes them, and room for them in FP8 or scaled F16 if a product takes that.
struct Operand {
  Matrix plain;
  Matrix quantized;
};

// Reused by every batch, and sized for one in which every token goes to the same experts.
struct Scratch {
  Scratch() = default;
  Scratch(const Residency& residency, Arena& arena);

  Operand x;
  Matrix r;
  float* inverse_rms = nullptr;  // Of r.
  float* logits = nullptr;
  Plan plan;
  Operand v;  // The latent input, and then the latent sum.
  Operand h;  // Only ever in one form, so the two share their memory; shared_h too.
  Matrix y;
  Matrix projected;
  Operand shared_h;
  Matrix shared_y;
  float* gates = nullptr;
};

}  // namespace expertd::gpu
