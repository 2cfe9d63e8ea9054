// How fast the GPU can read and multiply, for the floor under a layer's time.
#pragma once

#include "absl/status/statusor.h"

namespace expertd {

// Each per microsecond, at best, in a short burst.
struct Ceilings {
  double bytes = 0;
  double flops = 0;
  double fp8_flops = 0;
};

// Only in a build with CUDA.
absl::StatusOr<Ceilings> MeasureCeilings();

}  // namespace expertd
