// Moves weights to the device, and packs them there.
#pragma once

#include <array>
#include <memory>

#include "kernels/cuda/memory.h"
#include "kernels/cuda/runtime.h"

namespace expertd::gpu {

// Factors are read into pinned memory, and packed from there into a matrix on the workbench, which
// then goes to its place. One is read while the one before it is packed, except that
// ChoosePairBytes waits for a matrix that may be squeezed.
class Loader {
 public:
  static std::int64_t WorkbenchBytes(const PackedShape& shape);

  // `workbench` is device memory, enough for every shape that will be loaded.
  static absl::StatusOr<std::unique_ptr<Loader>> Create(const LayerSpec& spec, std::byte* workbench,
                                                        cudaStream_t stream);

  absl::Status LoadParameters(const Parameters& parameters, DeviceLayer& layer);

  // A matrix takes these in order, the first for each of its factors.
  absl::Status PackFactor(const WeightSource& source, const MatrixToLoad& slot,
                          const PackedShape& packed);
  absl::StatusOr<int> ChoosePairBytes(const PackedShape& packed);
  absl::Status Store(const PackedShape& packed, const HeldMatrix& held, HeldMatrix* table_entry);

 private:
  struct Staging {
    HostMemory memory = {nullptr, nullptr};
    Event packed;
  };

  Loader(const LayerSpec& spec, std::byte* workbench, cudaStream_t stream);

  absl::Status Copy(void* target, const void* source, std::size_t bytes);

  // Calls `pack(arena, chain)` with staging memory that the device has finished with.
  template <typename Pack>
  absl::Status WithStaging(const Pack& pack);

  LayerSpec spec_;
  cudaStream_t stream_;
  int* largest_pair_;  // The workbench: this, and then the matrix.
  std::byte* matrix_;
  std::array<Staging, 2> staging_;
};

}  // namespace expertd::gpu
