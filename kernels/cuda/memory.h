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
  std::array<float*, kNumRoles> parameters = {};  // All but the router and its gain.
  PerProduct<PackedShape> shapes;
  PerProduct<HeldMatrix*> matrices;  // Tables on the device. The matrices lie outside the arena.
};

// Rows in the compute type, and room to quantise them if any product that takes them is FP8.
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
