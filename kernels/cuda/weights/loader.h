// Moves weights to the device, and packs them there.
#pragma once

#include <array>
#include <memory>

#include "kernels/cuda/common/runtime.h"
#include "kernels/cuda/weights/layer_weights.h"

namespace expertd::gpu {

// A GEMM's factors, gate and up or a lone matrix, are read into pinned memory and packed from there
// into the packing buffer. The whole then goes to its place, squeezed if it can be. One factor is
// read while the one before it is packed, except that ChooseTileBytes waits for the device.
class Loader {
 public:
  static std::int64_t PackingBytes(const PackedShape& shape);

  // `packing_buffer` is device memory, enough for every shape that will be loaded.
  static absl::StatusOr<std::unique_ptr<Loader>> Create(const LayerSpec& spec,
                                                        std::byte* packing_buffer,
                                                        cudaStream_t stream);

  absl::Status LoadParameters(const Parameters& parameters, LayerWeights& layer);

  // A matrix takes these in order, the first for each of its factors.
  absl::Status PackFactor(const WeightSource& source, const MatrixToLoad& matrix,
                          const GemmWeights& gemm);
  absl::StatusOr<int> ChooseTileBytes(const PackedShape& packed);
  absl::Status Store(const PackedShape& packed, const HeldMatrix& held, HeldMatrix* table_entry);

 private:
  struct Staging {
    HostMemory memory = {nullptr, nullptr};
    Event packed;
  };

  Loader(const LayerSpec& spec, std::byte* packing_buffer, cudaStream_t stream);

  absl::Status Copy(void* target, const void* source, std::size_t bytes);

  // Calls `pack(arena, chain)` with staging memory that the device has finished with.
  template <typename Pack>
  absl::Status WithStaging(const Pack& pack);

  LayerSpec spec_;
  cudaStream_t stream_;
  int* largest_tile_;  // The packing buffer: this, and then the matrix.
  std::byte* matrix_;
  std::array<Staging, 2> staging_;
};

}  // namespace expertd::gpu
