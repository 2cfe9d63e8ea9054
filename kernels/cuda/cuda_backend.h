// The backend for Hopper GPUs.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "kernels/backend.h"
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
  Pipeline& pipeline() { return *pipeline_; }
  cudaStream_t stream() { return stream_.get(); }

 private:
  CudaBackend() = default;

  absl::StatusOr<Footprint> Measure(const LayerSpec& spec, const BatchBudget& budget) override;
  absl::Status Allocate(const LayerSpec& spec, std::span<const int> layers,
                        const BatchBudget& budget) override;
  absl::Status LoadMatrix(const WeightSource& source, MatrixId id) override;

  // Copies routes between the running batch's segments and the arrays that the kernels see.
  void CopyRoutes(bool to_segments);

  std::string name_;
  int sm_count_ = 0;
  Stream stream_;
  std::unique_ptr<Pipeline> pipeline_;
  DeviceMemory x_;
  HostMemory routes_ = {nullptr, nullptr};
  std::int32_t* ids_ = nullptr;  // [slots], in routes_.
  float* weights_ = nullptr;     // [slots], in routes_.
  const Batch* running_ = nullptr;
};

}  // namespace expertd::gpu
