// The backend for Hopper GPUs.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cuda/loader.h"
#include "kernels/cuda/pipeline.h"
#include "kernels/cuda/runtime.h"

namespace expertd::gpu {

// Kernels read and write the segments' pinned buffers in place, so a batch of any number of small
// requests costs no copies of its own.
class CudaBackend final : public Backend {
 public:
  // Takes the first visible GPU, or says why it cannot.
  static absl::StatusOr<std::unique_ptr<CudaBackend>> Create();

  std::string device() const override { return "cuda: " + name_; }
  absl::StatusOr<HostMemory> AllocateHost(std::int64_t bytes) override;
  absl::Status Start(const Batch& batch) override;
  absl::Status Wait() override;

  // For callers whose tensors are already on the device. Valid after Load.
  Pipeline PipelineFor(const Batch& batch) const;
  cudaStream_t stream() { return stream_.get(); }

 private:
  CudaBackend() = default;

  absl::StatusOr<Footprint> Measure() override;
  absl::Status Allocate() override;
  absl::Status LoadParameters(int layer, Parameters parameters) override;
  absl::Status LoadMatrix(const WeightSource& source, const MatrixSlot& slot) override;

  // Copies routes between the running batch's segments and the arrays that the kernels see.
  void CopyRoutes(bool to_segments);

  std::string name_;
  int sm_count_ = 0;
  Stream stream_;
  std::vector<DeviceMemory> memory_;
  std::map<int, DeviceLayer> layers_;
  Scratch scratch_;
  std::unique_ptr<Loader> loader_;
  HostMemory routes_ = {nullptr, nullptr};
  std::int32_t* ids_ = nullptr;  // [slots], in routes_.
  float* weights_ = nullptr;     // [slots], in routes_.
  const Batch* running_ = nullptr;
};

}  // namespace expertd::gpu
