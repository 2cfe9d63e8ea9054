// Launching a kernel.
#pragma once

#include <cuda_runtime.h>

#include "kernels/cuda/stages.h"

namespace expertd::gpu {

struct LaunchShape {
  dim3 grid;
  int threads = 0;
  int shared_bytes = 0;
};

template <typename... Parameters, typename... Arguments>
void Launch(void (*kernel)(Parameters...), const LaunchShape& shape, Chain& chain,
            const Arguments&... arguments) {
  if (chain.error != cudaSuccess) return;
  cudaLaunchAttribute overlap = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = chain.launched++ > 0;
  const cudaLaunchConfig_t config = {.gridDim = shape.grid,
                                     .blockDim = dim3(shape.threads),
                                     .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                     .stream = chain.stream,
                                     .attrs = &overlap,
                                     .numAttrs = 1};
  chain.error = cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace expertd::gpu
