#include "kernels/cuda/pipeline.h"

#include <algorithm>
#include <utility>

namespace expertd::gpu {
namespace {

// cudaMalloc hands out large allocations in pages of this size.
constexpr int kPageBytes = 2 << 20;

std::int64_t LayerBytes(const LayerSpec& spec) {
  const Geometry geometry(spec);
  return geometry.router_bytes() + spec.num_experts * geometry.expert_bytes();
}

// Calls `visit(pointer, count)` for each scratch buffer.
template <typename Visitor>
void ForEachBuffer(const LayerSpec& spec, const BatchBudget& budget, Scratch& scratch,
                   const Visitor& visit) {
  const Geometry geometry(spec);
  const std::int64_t slots = budget.slots;
  const std::int64_t most_tiles = slots / NarrowTile::kTokens + spec.num_experts;
  visit(scratch.logits, std::int64_t{budget.tokens} * geometry.router_rows);
  visit(scratch.weights, slots);
  visit(scratch.placements, slots);
  visit(scratch.row_of_slot, slots);
  visit(scratch.token_of_row, slots);
  visit(scratch.tiles, most_tiles);
  visit(scratch.finished_up_items, most_tiles);
  visit(scratch.num_tiles, 1);
  visit(scratch.slots_of_expert, std::int64_t{spec.num_experts} * kCounterStride);
  visit(scratch.next_ticket, 1);
  visit(scratch.h, slots * geometry.h_stride);
  visit(scratch.y, slots * geometry.y_stride);
}

// Calls `launch` with the batch's inputs or outputs, as many segments at a time as a RowMap holds.
template <typename Launcher>
cudaError_t ForEachRowMap(const Batch& batch, bool outputs, const Launcher& launch) {
  RowMap map;
  for (const Segment& segment : batch.segments) {
    map.parts[map.num_parts++] = {
        .data = outputs ? segment.output : const_cast<std::byte*>(segment.input),
        .first_token = map.end_token,
        .dtype = outputs ? segment.output_type : segment.input_type};
    map.end_token += segment.tokens;
    if (map.num_parts == RowMap::kMaxParts || &segment == &batch.segments.back()) {
      if (const cudaError_t error = launch(map); error != cudaSuccess) return error;
      map.num_parts = 0;
    }
  }
  return cudaSuccess;
}

// The router is packed from F32, which holds any of its types exactly.
DType StagedType(const LayerSpec& spec, Role role) {
  return role == Role::kRouter ? DType::kF32 : spec.compute_type;
}

std::int64_t StagedBytes(const LayerSpec& spec, Role role) {
  return ShapeOf(spec, role).elements() * SizeOf(StagedType(spec, role));
}

}  // namespace

Footprint Pipeline::FootprintOf(const LayerSpec& spec, const BatchBudget& budget) {
  Footprint footprint = {.layer = RoundUp(LayerBytes(spec), kPageBytes)};
  Scratch unused;
  ForEachBuffer(spec, budget, unused, [&]<typename T>(T*&, std::int64_t count) {
    footprint.scratch += RoundUp(count * std::int64_t{sizeof(T)}, kPageBytes);
  });
  return footprint;
}

absl::StatusOr<std::unique_ptr<Pipeline>> Pipeline::Create(const LayerSpec& spec,
                                                           std::span<const int> layers,
                                                           const BatchBudget& budget, int sm_count,
                                                           cudaStream_t stream) {
  std::unique_ptr<Pipeline> pipeline(new Pipeline(spec, sm_count, stream));
  for (const int layer : layers) {
    EXPERTD_ASSIGN_OR_RETURN(pipeline->layers_[layer], AllocateDevice(LayerBytes(spec), stream));
  }
  absl::Status status;
  ForEachBuffer(spec, budget, pipeline->scratch_, [&]<typename T>(T*& pointer, std::int64_t count) {
    absl::StatusOr<DeviceMemory> memory = AllocateDevice(count * std::int64_t{sizeof(T)}, stream);
    status.Update(memory.status());
    if (!memory.ok()) return;
    pointer = reinterpret_cast<T*>(memory->get());
    pipeline->scratch_memory_.push_back(*std::move(memory));
  });
  EXPERTD_RETURN_IF_ERROR(status);
  const std::int64_t staged =
      std::max(StagedBytes(spec, Role::kRouter), StagedBytes(spec, Role::kUp));
  for (Staging& staging : pipeline->staging_) {
    EXPERTD_ASSIGN_OR_RETURN(staging.memory, AllocatePinned(staged));
    EXPERTD_ASSIGN_OR_RETURN(staging.packed, CreateEvent());
  }
  return pipeline;
}

absl::Status Pipeline::LoadMatrix(const WeightSource& source, MatrixId id) {
  std::swap(staging_[0], staging_[1]);
  const Staging& staging = staging_[0];
  EXPERTD_RETURN_IF_ERROR(Check(cudaEventSynchronize(staging.packed.get()), "to pack weights"));
  const std::span matrix(staging.memory.get(), StagedBytes(spec_, id.role));
  EXPERTD_RETURN_IF_ERROR(source.Read(id, StagedType(spec_, id.role), matrix));

  std::byte* packed = layers_.at(id.layer).get();
  if (id.role != Role::kRouter) {
    packed += geometry_.router_bytes() + id.expert * geometry_.expert_bytes();
  }
  EXPERTD_RETURN_IF_ERROR(
      Check(LaunchPack(spec_, id.role, matrix.data(), packed, stream_), "to pack weights"));
  return Check(cudaEventRecord(staging.packed.get(), stream_), "to pack weights");
}

absl::Status Pipeline::Ingest(const Batch& batch, std::uint16_t* x) {
  const auto ingest = [&](const RowMap& map) { return LaunchIngest(spec_, map, x, stream_); };
  return Check(ForEachRowMap(batch, /*outputs=*/false, ingest), "to read the inputs");
}

absl::Status Pipeline::Run(const Batch& batch, const std::uint16_t* x, std::int32_t* ids,
                           float* weights) {
  const std::byte* layer = layers_.at(batch.kind.layer).get();
  const int tokens = batch.tokens();
  // Narrow tiles serve while the average expert fills no more than three quarters of one.
  const bool wide = 4 * tokens * batch.kind.top_k > 3 * NarrowTile::kTokens * spec_.num_experts;
  const Pass pass = {.spec = spec_,
                     .geometry = geometry_,
                     .scratch = scratch_,
                     .router = layer,
                     .experts = layer + geometry_.router_bytes(),
                     .tokens = tokens,
                     .top_k = batch.kind.top_k,
                     .wide = wide,
                     .x = x,
                     .caller_routes = batch.kind.caller_routes,
                     .ids = ids,
                     .weights = weights};
  if (!pass.caller_routes) EXPERTD_RETURN_IF_ERROR(Check(LaunchRouter(pass, stream_), "to route"));
  EXPERTD_RETURN_IF_ERROR(Check(LaunchPlan(pass, stream_), "to plan"));
  const auto experts = spec_.compute_type == DType::kF16 ? LaunchF16Experts : LaunchBf16Experts;
  EXPERTD_RETURN_IF_ERROR(Check(experts(pass, sm_count_, stream_), "to run the experts"));
  const auto finalize = [&](const RowMap& map) { return LaunchFinalize(pass, map, stream_); };
  return Check(ForEachRowMap(batch, /*outputs=*/true, finalize), "to finalize");
}

}  // namespace expertd::gpu
