// The one entry to the CUDA kernels: runs a batch through a layer.
#pragma once

#include <cuda_runtime_api.h>

#include "absl/status/status.h"
#include "kernels/batch.h"
#include "kernels/cuda/weights/layer_weights.h"
#include "kernels/cuda/workspace.h"

namespace expertd::gpu {

// All of it lies in device memory, or in pinned host memory.
struct LayerTensors {
  const Batch& batch;  // Its segments' ids and weights are not used: `routes` stands in for them.
  Routes routes;
  // For a batch of one segment whose input is in device memory: the elements from one row to the
  // next, which are zeros past the row's width. Otherwise 0, and rows are dense. A BF16 layer reads
  // BF16 rows in place, and spares a kernel, if this is StrideOf(width).
  int device_input_stride = 0;
};

// Puts the layer's kernels on `stream`. It never waits for the device, allocates or reads a result,
// so it can be captured in a CUDA graph.
//
// The device that holds `weights` must be current. The batch must have at least one token, and fit
// the budget of `workspace`, which serves one batch at a time. Ids that the caller brings must have
// been checked. After an error the workspace must be zeroed again.
absl::Status Enqueue(const LayerWeights& weights, const Workspace& workspace,
                     const LayerTensors& tensors, cudaStream_t stream);

}  // namespace expertd::gpu
