// Gets one batch's tensors to the kernels and back, and tells how far the batch has come.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cuda/common/runtime.h"
#include "kernels/cuda/routing/plan.h"

namespace expertd::gpu {

// Kernels read and write small tensors in place, in pinned memory, which spares the calls that a
// copy takes. Large ones go through device memory by the copy engines, which run beside the kernels
// of another batch. A Transfer serves one batch at a time.
class Transfer {
 public:
  // The device memory that Create takes: enough for the budget's inputs and outputs in 16 bits.
  // Tensors that find no room in it stay in place.
  static std::int64_t DeviceBytes(const Residency& residency);

  // The kernels run in `compute`.
  static absl::StatusOr<Transfer> Create(const Residency& residency, cudaStream_t compute);

  // Queues the copies in, ahead of whatever `compute` is given next.
  absl::Status CopyIn(const Batch& batch);

  // The batch as the kernels are to see it, and the arrays that they use in place of its routes.
  const Batch& batch() const { return batch_; }
  const Routes& routes() const { return routes_; }

  // Queues the copies out, behind what `compute` has been given.
  absl::Status CopyOut();

  absl::StatusOr<Progress> Poll();

 private:
  struct Copies {
    absl::Status Start(cudaStream_t stream) const;

    std::vector<void*> targets;
    std::vector<const void*> sources;
    std::vector<std::size_t> sizes;
  };

  Transfer() = default;

  void PlanCopies();
  void CopyRoutes(bool to_segments) const;

  cudaStream_t compute_ = nullptr;
  Stream copies_;
  Event copied_;
  Event computed_;
  std::int64_t staging_bytes_ = 0;
  DeviceMemory staging_;
  HostMemory pinned_ = {nullptr, nullptr};
  Routes pinned_routes_;
  int experts_ = 0;

  Batch batch_;
  Routes routes_;
  Copies in_;
  Copies out_;
};

}  // namespace expertd::gpu
