#include "kernels/cuda/cuda_backend.h"

#include <algorithm>
#include <utility>

#include "kernels/cuda/find_gpu.h"

namespace expertd::gpu {
namespace {

// Left free for the driver, which loads each kernel at its first launch.
constexpr std::int64_t kDriverReserveBytes = 128 << 20;

constexpr int kTransfers = 2;

template <typename Memory, typename... Arguments>
std::int64_t BytesOf(const Arguments&... arguments) {
  Arena arena;
  const Memory counted(arguments..., arena);
  return arena.bytes();
}

}  // namespace

absl::StatusOr<std::unique_ptr<CudaBackend>> CudaBackend::Create() {
  EXPERTD_RETURN_IF_ERROR(FindGpu());
  cudaDeviceProp properties = {};
  EXPERTD_RETURN_IF_ERROR(Check(cudaGetDeviceProperties(&properties, 0), "to open the GPU"));
  std::unique_ptr<CudaBackend> backend(new CudaBackend());
  backend->name_ = properties.name;
  backend->sm_count_ = properties.multiProcessorCount;
  EXPERTD_ASSIGN_OR_RETURN(backend->stream_, CreateStream());
  return backend;
}

absl::StatusOr<HostMemory> CudaBackend::AllocateHost(std::int64_t bytes) {
  return AllocatePinned(bytes);
}

absl::StatusOr<Footprint> CudaBackend::Measure() {
  std::size_t free = 0;
  std::size_t total = 0;
  EXPERTD_RETURN_IF_ERROR(Check(cudaMemGetInfo(&free, &total), "to measure free memory"));
  Footprint footprint = {.free = static_cast<std::int64_t>(free)};
  scratch_bytes_ = BytesOf<Scratch>(residency());
  for (const auto& [number, formats] : residency().layers) {
    Arena arena;
    const DeviceLayer layer(residency(), number, arena);
    footprint.layers[number] = arena.bytes();
    for (const Gemm product : kGemms) {
      const PackedShape& shape = layer.shapes[product];
      if (residency().CountOf(product) == 0) continue;
      footprint.layers[number] += residency().CountOf(product) * shape.least_bytes();
      footprint.may_grow |= shape.squeezable;
      scratch_bytes_ = std::max(scratch_bytes_, Loader::WorkbenchBytes(shape));
    }
  }
  footprint.scratch = RoundUp(scratch_bytes_, kPageBytes) +
                      kTransfers * Transfer::DeviceBytes(residency()) + kDriverReserveBytes;
  return footprint;
}

absl::Status CudaBackend::Allocate() {
  for (const auto& [layer, bytes] : footprint().layers) weights_.Expect(bytes);
  for (const auto& [layer, formats] : residency().layers) {
    EXPERTD_ASSIGN_OR_RETURN(std::byte* const memory,
                             weights_.Take(BytesOf<DeviceLayer>(residency(), layer), stream()));
    Arena arena(memory);
    layers_.try_emplace(layer, residency(), layer, arena);
  }
  EXPERTD_ASSIGN_OR_RETURN(scratch_memory_, AllocateDevice(scratch_bytes_, stream()));
  Arena arena(scratch_memory_.get());
  scratch_ = Scratch(residency(), arena);
  for (int i = 0; i < kTransfers; ++i) {
    EXPERTD_ASSIGN_OR_RETURN(Transfer transfer, Transfer::Create(residency(), stream()));
    transfers_.push_back(std::move(transfer));
  }
  EXPERTD_ASSIGN_OR_RETURN(loader_,
                           Loader::Create(residency().spec, scratch_memory_.get(), stream()));
  return absl::OkStatus();
}

absl::Status CudaBackend::LoadParameters(int layer, Parameters parameters) {
  return loader_->LoadParameters(parameters, layers_.at(layer));
}

absl::Status CudaBackend::LoadMatrix(const WeightSource& source, const MatrixToLoad& slot) {
  const DeviceLayer& layer = layers_.at(slot.weights.layer);
  const PackedShape& shape = layer.shapes[slot.gemm];
  EXPERTD_RETURN_IF_ERROR(loader_->PackFactor(source, slot, shape));
  if (shape.gated && slot.factor == 0) return absl::OkStatus();

  HeldMatrix held;
  EXPERTD_ASSIGN_OR_RETURN(held.pair_bytes, loader_->ChoosePairBytes(shape));
  const std::int64_t bytes = shape.BytesWith(held.pair_bytes);
  const std::int64_t growth = bytes - shape.least_bytes();
  EXPERTD_RETURN_IF_ERROR(Grow(slot.weights.layer, growth, weights_.WasteOf(bytes)));
  weights_.Expect(growth);
  EXPERTD_ASSIGN_OR_RETURN(held.data, weights_.Take(bytes, stream()));
  return loader_->Store(shape, held, layer.matrices[slot.gemm] + slot.index);
}

absl::Status CudaBackend::FinishLoad() {
  EXPERTD_RETURN_IF_ERROR(Check(cudaMemsetAsync(scratch_memory_.get(), 0, scratch_bytes_, stream()),
                                "to clear memory"));
  EXPERTD_RETURN_IF_ERROR(Check(cudaStreamSynchronize(stream()), "to load weights"));
  loader_.reset();
  return absl::OkStatus();
}

Pipeline CudaBackend::PipelineFor(const Batch& batch) const {
  return {residency(), layers_.at(batch.kind.layer), scratch_, batch, {stream_.get(), sm_count_}};
}

absl::Status CudaBackend::Start(const Batch& batch) {
  Transfer& transfer = transfers_[started_++ % kTransfers];
  EXPERTD_RETURN_IF_ERROR(transfer.CopyIn(batch));
  Pipeline pipeline = PipelineFor(transfer.batch());
  EXPERTD_RETURN_IF_ERROR(pipeline.Ingest());
  EXPERTD_RETURN_IF_ERROR(pipeline.Run(transfer.routes()));
  return transfer.CopyOut();
}

absl::StatusOr<Progress> CudaBackend::Poll() {
  EXPERTD_ASSIGN_OR_RETURN(const Progress progress, transfers_[done_ % kTransfers].Poll());
  if (progress == Progress::kDone) ++done_;
  return progress;
}

std::span<const int> CudaBackend::rows_of_expert() const {
  return {transfers_[(done_ - 1) % kTransfers].routes().rows_of_expert,
          static_cast<std::size_t>(residency().experts.count)};
}

}  // namespace expertd::gpu
