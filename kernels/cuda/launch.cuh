// Launching a kernel.
#pragma once

#include <cuda_runtime.h>

namespace expertd::gpu {

struct LaunchShape {
  dim3 grid;
  int threads = 0;
  int shared_bytes = 0;
  // Whether the kernel may start before the stream's previous one has finished. Each of its threads
  // must then call AwaitPreviousKernel before it touches anything that this batch writes.
  bool overlap_previous = false;
};

template <typename... Parameters, typename... Arguments>
cudaError_t Launch(void (*kernel)(Parameters...), const LaunchShape& shape, cudaStream_t stream,
                   const Arguments&... arguments) {
  cudaLaunchAttribute overlap = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = shape.overlap_previous;
  const cudaLaunchConfig_t config = {.gridDim = shape.grid,
                                     .blockDim = dim3(shape.threads),
                                     .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                     .stream = stream,
                                     .attrs = &overlap,
                                     .numAttrs = 1};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace expertd::gpu
