#include "kernels/cuda/cuda_backend.h"

#include <algorithm>

namespace expertd::gpu {
namespace {

// Left free for the driver, which loads each kernel at its first launch.
constexpr std::int64_t kDriverReserveBytes = 128 << 20;

std::int64_t InputBytes(const LayerSpec& spec, const BatchBudget& budget) {
  return SizeOf(spec.compute_type) * budget.tokens * Geometry(spec).x_stride;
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

absl::StatusOr<Footprint> CudaBackend::Measure(const LayerSpec& spec, const BatchBudget& budget) {
  std::size_t free = 0;
  std::size_t total = 0;
  EXPERTD_RETURN_IF_ERROR(Check(cudaMemGetInfo(&free, &total), "to measure free memory"));
  Footprint footprint = Pipeline::FootprintOf(spec, budget);
  footprint.scratch += InputBytes(spec, budget) + kDriverReserveBytes;
  footprint.free = static_cast<std::int64_t>(free);
  return footprint;
}

absl::Status CudaBackend::Allocate(const LayerSpec& spec, std::span<const int> layers,
                                   const BatchBudget& budget) {
  EXPERTD_ASSIGN_OR_RETURN(pipeline_, Pipeline::Create(spec, layers, budget, sm_count_, stream()));
  EXPERTD_ASSIGN_OR_RETURN(x_, AllocateDevice(InputBytes(spec, budget), stream()));
  constexpr std::int64_t kRouteBytes = sizeof *ids_ + sizeof *weights_;
  EXPERTD_ASSIGN_OR_RETURN(routes_, AllocatePinned(budget.slots * kRouteBytes));
  ids_ = reinterpret_cast<std::int32_t*>(routes_.get());
  weights_ = reinterpret_cast<float*>(ids_ + budget.slots);
  return absl::OkStatus();
}

absl::Status CudaBackend::LoadMatrix(const WeightSource& source, MatrixId id) {
  return pipeline_->LoadMatrix(source, id);
}

absl::Status CudaBackend::Start(const Batch& batch) {
  running_ = &batch;
  auto* x = reinterpret_cast<std::uint16_t*>(x_.get());
  EXPERTD_RETURN_IF_ERROR(pipeline_->Ingest(batch, x));
  if (batch.kind.caller_routes) CopyRoutes(/*to_segments=*/false);
  const bool uses_routes =
      std::ranges::any_of(batch.segments, [](const Segment& s) { return s.ids != nullptr; });
  return pipeline_->Run(batch, x, uses_routes ? ids_ : nullptr, weights_);
}

absl::Status CudaBackend::Wait() {
  EXPERTD_RETURN_IF_ERROR(Check(cudaStreamSynchronize(stream()), "while running a batch"));
  if (!running_->kind.caller_routes) CopyRoutes(/*to_segments=*/true);
  return absl::OkStatus();
}

void CudaBackend::CopyRoutes(bool to_segments) {
  int first = 0;
  for (const Segment& segment : running_->segments) {
    const int slots = segment.tokens * running_->kind.top_k;
    const auto copy = [&](auto* own, auto* staged) {
      std::copy_n(to_segments ? staged : own, slots, to_segments ? own : staged);
    };
    if (segment.ids != nullptr) {
      copy(segment.ids, ids_ + first);
      copy(segment.weights, weights_ + first);
    }
    first += slots;
  }
}

}  // namespace expertd::gpu
