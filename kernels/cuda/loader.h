// Moves weights to the device, and packs them there.
#pragma once

#include <array>
#include <memory>

#include "kernels/cuda/memory.h"
#include "kernels/cuda/runtime.h"

namespace expertd::gpu {

// One matrix is read into pinned memory while the one before it is packed from there.
class Loader {
 public:
  static absl::StatusOr<std::unique_ptr<Loader>> Create(const LayerSpec& spec, cudaStream_t stream);

  absl::Status LoadParameters(const Parameters& parameters, const DeviceLayer& layer);
  absl::Status LoadMatrix(const WeightSource& source, const MatrixSlot& slot,
                          const DeviceLayer& layer);

 private:
  struct Staging {
    HostMemory memory = {nullptr, nullptr};
    Event packed;
  };

  Loader(const LayerSpec& spec, cudaStream_t stream) : spec_(spec), stream_(stream) {}

  // Calls `pack(arena, chain)` with staging memory that the device has finished with.
  template <typename Pack>
  absl::Status WithStaging(const Pack& pack);

  LayerSpec spec_;
  cudaStream_t stream_;
  std::array<Staging, 2> staging_;
};

}  // namespace expertd::gpu
