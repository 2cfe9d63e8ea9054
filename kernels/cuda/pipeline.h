// A model's layers on the GPU, and the sequence of kernels that runs one.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cuda/runtime.h"
#include "kernels/cuda/stages.h"

namespace expertd::gpu {

// Owns the weights and the scratch. All its work goes on one stream, and only LoadMatrix waits.
class Pipeline {
 public:
  // Leaves `free` at zero.
  static Footprint FootprintOf(const LayerSpec& spec, const BatchBudget& budget);

  static absl::StatusOr<std::unique_ptr<Pipeline>> Create(const LayerSpec& spec,
                                                          std::span<const int> layers,
                                                          const BatchBudget& budget, int sm_count,
                                                          cudaStream_t stream);

  absl::Status LoadMatrix(const WeightSource& source, MatrixId id);

  // Gathers the batch's inputs into x [T, x_stride].
  absl::Status Ingest(const Batch& batch, std::uint16_t* x);

  // From x to the batch's outputs. `ids` and `weights` stand in for the segments' own: see Pass.
  absl::Status Run(const Batch& batch, const std::uint16_t* x, std::int32_t* ids, float* weights);

 private:
  // A matrix on its way to the device.
  struct Staging {
    HostMemory memory = {nullptr, nullptr};
    Event packed;
  };

  Pipeline(const LayerSpec& spec, int sm_count, cudaStream_t stream)
      : spec_(spec), geometry_(spec), sm_count_(sm_count), stream_(stream) {}

  LayerSpec spec_;
  Geometry geometry_;
  int sm_count_;
  cudaStream_t stream_;
  std::map<int, DeviceMemory> layers_;  // The router, then the experts.
  Scratch scratch_;
  std::vector<DeviceMemory> scratch_memory_;
  std::array<Staging, 2> staging_;  // One is read into while the other is packed.
};

}  // namespace expertd::gpu
