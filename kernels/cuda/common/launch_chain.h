// The state that the kernel launches of one batch share.
#pragma once

#include <cuda_runtime_api.h>

namespace expertd::gpu {

// Kernels that follow each other in one stream by programmatic dependent launch: each but the first
// may start before the one ahead of it has finished. So a kernel must call AwaitPreviousKernel
// before it touches anything that the chain writes, unless it says how else that is ordered.
struct LaunchChain {
  // The next kernel will start only when all before it have finished.
  void SerializeNextLaunch() { launched = 0; }

  cudaStream_t stream = nullptr;
  int sm_count = 0;
  int launched = 0;
  cudaError_t error = cudaSuccess;  // The first one. No kernel is launched after it.
};

}  // namespace expertd::gpu
