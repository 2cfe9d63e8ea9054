#include "kernels/cuda/cuda_backend.h"

#include <utility>

namespace expertd::gpu {
namespace {

// Left free for the driver, which loads each kernel at its first launch.
constexpr std::int64_t kDriverReserveBytes = 128 << 20;

constexpr int kTransfers = 2;

// What cudaMalloc takes for the memory of a DeviceLayer or Scratch.
template <typename Memory, typename... Arguments>
std::int64_t BytesOf(const Arguments&... arguments) {
  Arena arena;
  const Memory counted(arguments..., arena);
  return RoundUp(arena.bytes(), kPageBytes);
}

}  // namespace

absl::StatusOr<std::unique_ptr<CudaBackend>> CudaBackend::Create() {
  int driver_version = 0;
  cudaDriverGetVersion(&driver_version);
  if (driver_version == 0) return absl::NotFoundError("no NVIDIA driver is installed");
  cudaDeviceProp properties = {};
  EXPERTD_RETURN_IF_ERROR(Check(cudaGetDeviceProperties(&properties, 0), "to find a GPU"));
  const std::string name = properties.name;
  if (properties.major != 9) {
    return absl::NotFoundError(absl::StrCat(name, " has compute capability ", properties.major, ".",
                                            properties.minor, "; the kernels need 9.0 (Hopper)"));
  }
  std::unique_ptr<CudaBackend> backend(new CudaBackend());
  backend->name_ = name;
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
  Footprint footprint = {.scratch = BytesOf<Scratch>(residency()) +
                                    kTransfers * Transfer::DeviceBytes(residency()) +
                                    kDriverReserveBytes,
                         .free = static_cast<std::int64_t>(free)};
  for (const auto& layer : residency().layers) {
    footprint.layers[layer.first] = BytesOf<DeviceLayer>(residency(), layer.first);
  }
  return footprint;
}

absl::Status CudaBackend::Allocate() {
  const auto allocate = [&](std::int64_t bytes) -> absl::StatusOr<Arena> {
    EXPERTD_ASSIGN_OR_RETURN(memory_.emplace_back(), AllocateDevice(bytes, stream()));
    return Arena(memory_.back().get());
  };
  for (const auto& [layer, bytes] : footprint().layers) {
    EXPERTD_ASSIGN_OR_RETURN(Arena arena, allocate(bytes));
    layers_.try_emplace(layer, residency(), layer, arena);
  }
  EXPERTD_ASSIGN_OR_RETURN(Arena arena, allocate(BytesOf<Scratch>(residency())));
  scratch_ = Scratch(residency(), arena);
  for (int i = 0; i < kTransfers; ++i) {
    EXPERTD_ASSIGN_OR_RETURN(Transfer transfer, Transfer::Create(residency(), stream()));
    transfers_.push_back(std::move(transfer));
  }
  EXPERTD_ASSIGN_OR_RETURN(loader_, Loader::Create(residency().spec, stream()));
  return absl::OkStatus();
}

absl::Status CudaBackend::LoadParameters(int layer, Parameters parameters) {
  return loader_->LoadParameters(parameters, layers_.at(layer));
}

absl::Status CudaBackend::LoadMatrix(const WeightSource& source, const MatrixSlot& slot) {
  return loader_->LoadMatrix(source, slot, layers_.at(slot.weights.layer));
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
