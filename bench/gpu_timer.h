// Times work on a stream by the GPU's own clock.
#pragma once

#include "kernels/cuda/common/runtime.h"

namespace expertd {

// Leaves L2 full of clean lines. Writing would leave write-backs for later kernels to pay.
cudaError_t ReadZeros(std::byte* zeros, std::int64_t bytes, cudaStream_t stream);

// The microseconds that the work takes which `enqueue()` puts on `stream`.
template <typename Enqueuer>
absl::StatusOr<double> TimeOnGpu(cudaStream_t stream, const Enqueuer& enqueue) {
  EXPERTD_ASSIGN_OR_RETURN(const gpu::Event start, gpu::CreateEvent());
  EXPERTD_ASSIGN_OR_RETURN(const gpu::Event stop, gpu::CreateEvent());
  float milliseconds = 0;
  // A braced list is evaluated in order.
  for (const cudaError_t error :
       {cudaEventRecord(start.get(), stream), enqueue(), cudaEventRecord(stop.get(), stream),
        cudaStreamSynchronize(stream),
        cudaEventElapsedTime(&milliseconds, start.get(), stop.get())}) {
    EXPERTD_RETURN_IF_ERROR(gpu::Check(error, "while timing"));
  }
  return 1e3 * milliseconds;
}

}  // namespace expertd
