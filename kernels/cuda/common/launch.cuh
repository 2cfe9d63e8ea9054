// Launching a kernel.
#pragma once

#include <cuda_runtime.h>

#include "kernels/cuda/common/launch_chain.h"

namespace expertd::gpu {

struct LaunchShape {
  dim3 grid;
  int threads = 0;
  int shared_bytes = 0;
  unsigned cluster = 1;  // CTAs.
};

// Needed for more than 48 KB of shared memory.
template <auto kKernel, int kBytes>
void AllowSharedMemory(LaunchChain& chain) {
  static const cudaError_t error =
      cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  if (error != cudaSuccess) chain.error = error;
}

template <typename... Parameters, typename... Arguments>
void Launch(void (*kernel)(Parameters...), const LaunchShape& shape, LaunchChain& chain,
            const Arguments&... arguments) {
  if (chain.error != cudaSuccess) return;
  cudaLaunchAttribute attributes[] = {{.id = cudaLaunchAttributeProgrammaticStreamSerialization},
                                      {.id = cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = chain.launched > 0;
  attributes[1].val.clusterDim = {shape.cluster, 1, 1};
  const cudaLaunchConfig_t config = {.gridDim = shape.grid,
                                     .blockDim = dim3(shape.threads),
                                     .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                     .stream = chain.stream,
                                     .attrs = attributes,
                                     .numAttrs = shape.cluster > 1 ? 2U : 1U};
  chain.error = cudaLaunchKernelEx(&config, kernel, arguments...);
  ++chain.launched;
}

}  // namespace expertd::gpu
