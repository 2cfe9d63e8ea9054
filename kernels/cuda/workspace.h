// Where a batch's intermediate results lie on the device.
#pragma once

#include "kernels/backend.h"
#include "kernels/cuda/common/arena.h"
#include "kernels/cuda/common/matrix.h"
#include "kernels/cuda/routing/plan.h"

namespace expertd::gpu {

// Rows that a GEMM takes, in both of the forms that they can have.
struct Operand {
  Matrix plain;   // As a GEMM writes them: BF16, or F32 in an F16 layer.
  Matrix scaled;  // In E4M3 or F16, with their scales, if any layer has a GEMM that takes that.
};

// For all the layers of a Residency, and sized for a batch in which every token goes to the same
// experts. Its memory must be zero before the first batch. Each batch leaves it ready for the next.
struct Workspace {
  Workspace() = default;
  Workspace(const Residency& residency, int device_sm_count, Arena& arena);

  int sm_count = 0;
  Operand x;  // The hidden states. An F16 layer has them only scaled, under both names.
  Matrix r;   // The router's own input, if it has one.
  float* inverse_rms = nullptr;  // Of the router's input.
  float* logits = nullptr;
  Plan plan;
  Operand v;  // The latent input, and then the latent sum.
  Operand h;  // The routed experts' activations.
  Matrix y;   // Their outputs.
  Matrix projected;
  Operand shared_h;
  Matrix shared_y;
  float* gates = nullptr;  // Of the shared expert.
};

}  // namespace expertd::gpu
