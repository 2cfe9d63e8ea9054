// The backend for Hopper GPUs.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cuda/backend/transfer.h"
#include "kernels/cuda/common/runtime.h"
#include "kernels/cuda/weights/loader.h"
#include "kernels/cuda/weights/weight_pool.h"
#include "kernels/cuda/workspace.h"

namespace expertd::gpu {

class CudaBackend final : public Backend {
 public:
  // Takes the first visible GPU, or says why it cannot: NotFound only if there is no supported one.
  static absl::StatusOr<std::unique_ptr<CudaBackend>> Create();

  std::string device() const override { return "cuda: " + name_; }
  std::string numerics() const override { return "cuda sm90"; }
  Format HeldAs(Format format) const override { return GpuFormatOf(format).format; }
  absl::StatusOr<HostMemory> AllocateHost(std::int64_t bytes) override;
  absl::StatusOr<Pin> PinHost(std::span<std::byte> memory) const override;
  bool asynchronous() const override { return true; }
  absl::Status Start(const Batch& batch) override;
  absl::StatusOr<Progress> Poll() override;
  std::span<const int> rows_of_expert() const override;

  // After Load, for a caller that enqueues layers itself (layer.h) between the backend's batches.
  const LayerWeights& weights(int layer) const { return layers_.at(layer); }
  const Workspace& workspace() const { return workspace_; }
  cudaStream_t stream() { return stream_.get(); }

 private:
  CudaBackend() = default;

  absl::StatusOr<Footprint> Measure() override;
  absl::Status Allocate() override;
  absl::Status LoadParameters(int layer, Parameters parameters) override;
  absl::Status LoadMatrix(const WeightSource& source, const MatrixToLoad& matrix) override;
  absl::Status FinishLoad() override;

  std::string name_;
  int sm_count_ = 0;
  Stream stream_;
  WeightPool pool_;
  std::map<int, LayerWeights> layers_;
  std::int64_t workspace_bytes_ = 0;
  DeviceMemory workspace_memory_;  // The loader's packing buffer, until the load is finished.
  Workspace workspace_;
  std::unique_ptr<Loader> loader_;
  std::vector<Transfer> transfers_;  // Batches take them in turn.
  std::size_t started_ = 0;
  std::size_t done_ = 0;
};

}  // namespace expertd::gpu
