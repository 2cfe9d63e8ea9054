#include "kernels/cuda/backend/cuda_backend.h"

#include <algorithm>
#include <utility>

#include "kernels/cuda/backend/find_gpu.h"
#include "kernels/cuda/layer.h"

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

absl::StatusOr<Backend::Pin> CudaBackend::PinHost(std::span<std::byte> memory) const {
  EXPERTD_RETURN_IF_ERROR(
      Check(cudaHostRegister(memory.data(), memory.size(), cudaHostRegisterMapped),
            "to pin host memory"));
  Pin pin(memory.data(), cudaHostUnregister);
  void* on_device = nullptr;
  EXPERTD_RETURN_IF_ERROR(
      Check(cudaHostGetDevicePointer(&on_device, memory.data(), 0), "to map host memory"));
  if (on_device == memory.data()) return pin;
  return absl::UnimplementedError("this GPU sees pinned memory at another address than the host");
}

absl::StatusOr<Footprint> CudaBackend::Measure() {
  std::size_t free = 0;
  std::size_t total = 0;
  EXPERTD_RETURN_IF_ERROR(Check(cudaMemGetInfo(&free, &total), "to measure free memory"));
  Footprint footprint = {.free = static_cast<std::int64_t>(free)};
  workspace_bytes_ = BytesOf<Workspace>(residency(), sm_count_);
  for (const auto& [number, formats] : residency().layers) {
    Arena arena;
    const LayerWeights layer(residency(), number, arena);
    footprint.layers[number] = arena.bytes();
    for (const GemmWeights& gemm : layer.gemms) {
      if (gemm.count == 0) continue;
      footprint.layers[number] += gemm.count * gemm.shape.least_bytes();
      footprint.may_grow |= gemm.shape.squeezable();
      workspace_bytes_ = std::max(workspace_bytes_, Loader::PackingBytes(gemm.shape));
    }
  }
  footprint.scratch = RoundUp(workspace_bytes_, kPageBytes) +
                      kTransfers * Transfer::DeviceBytes(residency()) + kDriverReserveBytes;
  return footprint;
}

absl::Status CudaBackend::Allocate() {
  for (const auto& [layer, bytes] : footprint().layers) pool_.Expect(bytes);
  for (const auto& [layer, formats] : residency().layers) {
    EXPERTD_ASSIGN_OR_RETURN(std::byte* const memory,
                             pool_.Take(BytesOf<LayerWeights>(residency(), layer), stream()));
    Arena arena(memory);
    layers_.try_emplace(layer, residency(), layer, arena);
  }
  EXPERTD_ASSIGN_OR_RETURN(workspace_memory_, AllocateDevice(workspace_bytes_, stream()));
  Arena arena(workspace_memory_.get());
  workspace_ = Workspace(residency(), sm_count_, arena);
  for (int i = 0; i < kTransfers; ++i) {
    EXPERTD_ASSIGN_OR_RETURN(Transfer transfer, Transfer::Create(residency(), stream()));
    transfers_.push_back(std::move(transfer));
  }
  EXPERTD_ASSIGN_OR_RETURN(loader_,
                           Loader::Create(residency().spec, workspace_memory_.get(), stream()));
  return absl::OkStatus();
}

absl::Status CudaBackend::LoadParameters(int layer, Parameters parameters) {
  return loader_->LoadParameters(parameters, layers_.at(layer));
}

absl::Status CudaBackend::LoadMatrix(const WeightSource& source, const MatrixToLoad& matrix) {
  const GemmWeights& gemm = layers_.at(matrix.weights.layer).gemms[matrix.gemm];
  const PackedShape& shape = gemm.shape;
  EXPERTD_RETURN_IF_ERROR(loader_->PackFactor(source, matrix, gemm));
  if (shape.gated && matrix.factor == 0) return absl::OkStatus();

  HeldMatrix held;
  EXPERTD_ASSIGN_OR_RETURN(held.tile_bytes, loader_->ChooseTileBytes(shape));
  const std::int64_t bytes = shape.BytesWith(held.tile_bytes);
  const std::int64_t growth = bytes - shape.least_bytes();
  EXPERTD_RETURN_IF_ERROR(Grow(matrix.weights.layer, growth, pool_.WasteOf(bytes)));
  pool_.Expect(growth);
  EXPERTD_ASSIGN_OR_RETURN(held.data, pool_.Take(bytes, stream()));
  return loader_->Store(shape, held, gemm.matrices + matrix.index);
}

absl::Status CudaBackend::FinishLoad() {
  EXPERTD_RETURN_IF_ERROR(Check(
      cudaMemsetAsync(workspace_memory_.get(), 0, workspace_bytes_, stream()), "to clear memory"));
  EXPERTD_RETURN_IF_ERROR(Check(cudaStreamSynchronize(stream()), "to load weights"));
  loader_.reset();
  return absl::OkStatus();
}

absl::Status CudaBackend::Start(const Batch& batch) {
  Transfer& transfer = transfers_[started_++ % kTransfers];
  EXPERTD_RETURN_IF_ERROR(transfer.CopyIn(batch));
  const LayerTensors tensors = {.batch = transfer.batch(), .routes = transfer.routes()};
  EXPERTD_RETURN_IF_ERROR(Enqueue(weights(batch.kind.layer), workspace_, tensors, stream()));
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
