#include "kernels/cuda/cuda_backend.h"

#include <algorithm>

namespace expertd::gpu {
namespace {

// Left free for the driver, which loads each kernel at its first launch.
constexpr std::int64_t kDriverReserveBytes = 128 << 20;

// What cudaMalloc takes for the memory of a DeviceLayer or Scratch that `lay_out(arena)` makes.
template <typename LayOut>
std::int64_t BytesOf(const LayOut& lay_out) {
  constexpr int kPageBytes = 2 << 20;
  Arena arena;
  lay_out(arena);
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
  Footprint footprint = {
      .scratch =
          BytesOf([&](Arena& arena) { return Scratch(residency(), arena); }) + kDriverReserveBytes,
      .free = static_cast<std::int64_t>(free)};
  for (const auto& layer : residency().layers) {
    footprint.layers[layer.first] =
        BytesOf([&](Arena& arena) { return DeviceLayer(residency(), layer.first, arena); });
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
  EXPERTD_ASSIGN_OR_RETURN(Arena arena, allocate(footprint().scratch - kDriverReserveBytes));
  scratch_ = Scratch(residency(), arena);

  const std::int64_t slots = residency().budget.slots;
  EXPERTD_ASSIGN_OR_RETURN(routes_,
                           AllocatePinned(slots * (SizeOf(DType::kI32) + SizeOf(DType::kF32))));
  ids_ = reinterpret_cast<std::int32_t*>(routes_.get());
  weights_ = reinterpret_cast<float*>(ids_ + slots);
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
  running_ = &batch;
  Pipeline pipeline = PipelineFor(batch);
  EXPERTD_RETURN_IF_ERROR(pipeline.Ingest());
  if (batch.kind.has_ids()) CopyRoutes(/*to_segments=*/false);
  const bool uses_routes =
      std::ranges::any_of(batch.segments, [](const Segment& s) { return s.ids.data != nullptr; });
  return pipeline.Run(uses_routes ? ids_ : nullptr, weights_);
}

absl::Status CudaBackend::Wait() {
  EXPERTD_RETURN_IF_ERROR(Check(cudaStreamSynchronize(stream()), "while running a batch"));
  if (running_->kind.given != Given::kIdsAndWeights) CopyRoutes(/*to_segments=*/true);
  return absl::OkStatus();
}

void CudaBackend::CopyRoutes(bool to_segments) {
  int first = 0;
  for (const Segment& segment : running_->segments) {
    const int slots = segment.tokens * running_->kind.top_k;
    const auto copy = [&](auto* own, auto* staged) {
      std::copy_n(to_segments ? staged : own, slots, to_segments ? own : staged);
    };
    if (segment.ids) {
      copy(segment.ids.Row<std::int32_t>(0), ids_ + first);
      copy(segment.weights.Row<float>(0), weights_ + first);
    }
    first += slots;
  }
}

}  // namespace expertd::gpu
