#include "kernels/cuda/backend/transfer.h"

#include <algorithm>
#include <utility>

#include "kernels/cuda/common/arena.h"

namespace expertd::gpu {
namespace {

constexpr std::int64_t kSmallestStagedBytes = 128 << 10;

absl::StatusOr<bool> HasPassed(const Event& event) {
  const cudaError_t error = cudaEventQuery(event.get());
  if (error == cudaErrorNotReady) return false;
  EXPERTD_RETURN_IF_ERROR(Check(error, "while running a batch"));
  return true;
}

absl::Status Record(const Event& event, cudaStream_t stream) {
  return Check(cudaEventRecord(event.get(), stream), "to record an event");
}

absl::Status Await(const Event& event, cudaStream_t stream) {
  return Check(cudaStreamWaitEvent(stream, event.get()), "to order two streams");
}

}  // namespace

std::int64_t Transfer::DeviceBytes(const Residency& residency) {
  constexpr std::int64_t kStagedBytesPerElement = sizeof(float);
  return RoundUp(kStagedBytesPerElement * residency.budget.tokens * residency.spec.hidden_size,
                 kPageBytes);
}

absl::StatusOr<Transfer> Transfer::Create(const Residency& residency, cudaStream_t compute) {
  Transfer transfer;
  transfer.compute_ = compute;
  EXPERTD_ASSIGN_OR_RETURN(transfer.copies_, CreateStream());
  EXPERTD_ASSIGN_OR_RETURN(transfer.copied_, CreateEvent(cudaEventDisableTiming));
  EXPERTD_ASSIGN_OR_RETURN(transfer.computed_, CreateEvent(cudaEventDisableTiming));
  transfer.staging_bytes_ = DeviceBytes(residency);
  EXPERTD_ASSIGN_OR_RETURN(transfer.staging_, AllocateDevice(transfer.staging_bytes_, compute));
  EXPERTD_RETURN_IF_ERROR(Check(cudaStreamSynchronize(compute), "to clear memory"));

  transfer.experts_ = residency.experts.count;
  const auto lay_out = [&](Arena& arena) {
    return Routes{.ids = arena.Take<std::int32_t>(residency.budget.slots),
                  .weights = arena.Take<float>(residency.budget.slots),
                  .rows_of_expert = arena.Take<int>(transfer.experts_)};
  };
  Arena counted;
  lay_out(counted);
  EXPERTD_ASSIGN_OR_RETURN(transfer.pinned_, AllocatePinned(counted.bytes()));
  Arena arena(transfer.pinned_.get());
  transfer.pinned_routes_ = lay_out(arena);
  return transfer;
}

absl::Status Transfer::Copies::Start(cudaStream_t stream) const {
  cudaMemcpyAttributes attributes = {.srcAccessOrder = cudaMemcpySrcAccessOrderStream,
                                     .flags = cudaMemcpyFlagPreferOverlapWithCompute};
  std::size_t first = 0;
  return Check(cudaMemcpyBatchAsync(targets.data(), sources.data(), sizes.data(), sizes.size(),
                                    &attributes, &first, 1, stream),
               "to copy tensors");
}

void Transfer::PlanCopies() {
  in_ = out_ = {};
  Arena arena(staging_.get());
  for (Segment& segment : batch_.segments) {
    for (Rows* rows : {&segment.output, &segment.input, &segment.router_input}) {
      const std::int64_t bytes = *rows ? rows->BytesOf(segment.tokens) : 0;
      if (bytes < kSmallestStagedBytes || arena.bytes() + bytes > staging_bytes_) continue;
      std::byte* const host = std::exchange(rows->data, arena.Take(bytes));
      const bool out = rows == &segment.output;
      Copies& copies = out ? out_ : in_;
      copies.targets.push_back(out ? host : rows->data);
      copies.sources.push_back(out ? rows->data : host);
      copies.sizes.push_back(bytes);
    }
  }
}

absl::Status Transfer::CopyIn(const Batch& batch) {
  batch_ = batch;
  PlanCopies();
  if (!in_.sizes.empty()) {
    EXPERTD_RETURN_IF_ERROR(in_.Start(copies_.get()));
    EXPERTD_RETURN_IF_ERROR(Record(copied_, copies_.get()));
    EXPERTD_RETURN_IF_ERROR(Await(copied_, compute_));
  }
  routes_ = pinned_routes_;
  if (std::ranges::none_of(batch.segments, [](const Segment& s) { return s.ids.data; })) {
    routes_.ids = nullptr;
  }
  std::fill_n(routes_.rows_of_expert, experts_, 0);
  if (batch.kind.has_ids()) CopyRoutes(/*to_segments=*/false);
  return absl::OkStatus();
}

absl::Status Transfer::CopyOut() {
  EXPERTD_RETURN_IF_ERROR(Record(computed_, compute_));
  if (out_.sizes.empty()) return absl::OkStatus();
  EXPERTD_RETURN_IF_ERROR(Await(computed_, copies_.get()));
  EXPERTD_RETURN_IF_ERROR(out_.Start(copies_.get()));
  return Record(copied_, copies_.get());
}

absl::StatusOr<Progress> Transfer::Poll() {
  EXPERTD_ASSIGN_OR_RETURN(const bool computed, HasPassed(computed_));
  if (!computed) return Progress::kComputing;
  if (!out_.sizes.empty()) {
    EXPERTD_ASSIGN_OR_RETURN(const bool copied, HasPassed(copied_));
    if (!copied) return Progress::kCopyingOut;
  }
  if (batch_.kind.given != Given::kIdsAndWeights) CopyRoutes(/*to_segments=*/true);
  return Progress::kDone;
}

void Transfer::CopyRoutes(bool to_segments) const {
  int first = 0;
  for (const Segment& segment : batch_.segments) {
    const int slots = segment.tokens * batch_.kind.top_k;
    const auto copy = [&](auto* own, auto* staged) {
      std::copy_n(to_segments ? staged : own, slots, to_segments ? own : staged);
    };
    if (segment.ids) {
      copy(segment.ids.Row<std::int32_t>(0), routes_.ids + first);
      copy(segment.weights.Row<float>(0), routes_.weights + first);
    }
    first += slots;
  }
}

}  // namespace expertd::gpu
