// The kernels, one launcher a stage. All pointers are ones that the device can address.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/layout.h"
#include "kernels/layer_spec.h"
#include "kernels/weight_source.h"

namespace expertd::gpu {

// The two shapes of the expert product's work items.
struct NarrowTile {  // Many small items keep every SM reading when experts get few rows.
  static constexpr int kBlocks = 2;
  static constexpr int kTokens = 64;
};
struct WideTile {  // Large items do the most arithmetic for each byte that comes from L2.
  static constexpr int kBlocks = 4;
  static constexpr int kTokens = 160;
};

// Slots sorted by expert are "rows", and an expert's rows are cut into tiles. Each tile has a copy
// of its expert's record.
struct alignas(16) ExpertRows {
  int expert;
  int first_row;
  int rows;
  int first_tile;
};

// Ints between two experts' counters: atomics on one cache line would queue behind each other.
inline constexpr int kCounterStride = 32;

// Reused by every batch. S is the budget in slots.
struct Scratch {
  float* logits = nullptr;           // [T, router_rows]
  float* weights = nullptr;          // [S]
  int2* placements = nullptr;        // [S]: a slot's expert, and its rank among that expert's.
  int* row_of_slot = nullptr;        // [S]; negative for a slot with no expert.
  int* token_of_row = nullptr;       // [S]
  ExpertRows* tiles = nullptr;       // [most tiles]
  int* finished_up_items = nullptr;  // [most tiles]
  int* num_tiles = nullptr;          // [1]
  int* slots_of_expert = nullptr;    // [E, kCounterStride]; zero between batches.
  int* next_ticket = nullptr;        // [1]; zero between batches.
  std::uint16_t* h = nullptr;        // [S, h_stride]
  std::uint16_t* y = nullptr;        // [S, y_stride]
};

// One batch on one layer: the argument of every stage.
struct Pass {
  LayerSpec spec;
  Geometry geometry;
  Scratch scratch;
  const std::byte* router = nullptr;
  const std::byte* experts = nullptr;
  int tokens = 0;
  int top_k = 0;
  bool wide = false;                 // Which tile the plan and the product use.
  const std::uint16_t* x = nullptr;  // [T, x_stride], in the compute type.
  bool caller_routes = false;
  // [T, K]. Read if the caller routes; otherwise written, unless they are null.
  std::int32_t* ids = nullptr;
  float* weights = nullptr;
};

// Consecutive tokens of a batch, [T, H], that lie in several buffers of any floating-point types.
struct RowMap {
  struct Part {
    std::byte* data = nullptr;
    int first_token = 0;
    DType dtype = DType::kBF16;
  };
  static constexpr int kMaxParts = 32;

  int end_token = 0;
  int num_parts = 0;
  std::array<Part, kMaxParts> parts;
};

// Packs one row-major matrix into a layer's zeroed weights. The router comes as F32, and the others
// in the compute type.
cudaError_t LaunchPack(const LayerSpec& spec, Role role, const void* matrix, std::byte* packed,
                       cudaStream_t stream);

// Gathers `inputs` into x [T, x_stride], rounded to the compute type.
cudaError_t LaunchIngest(const LayerSpec& spec, const RowMap& inputs, std::uint16_t* x,
                         cudaStream_t stream);

// x to logits.
cudaError_t LaunchRouter(const Pass& pass, cudaStream_t stream);

// Logits, or the caller's routes, to weights, rows and tiles.
cudaError_t LaunchPlan(const Pass& pass, cudaStream_t stream);

// x to h to y, on `sm_count` blocks. One function a weight format.
cudaError_t LaunchBf16Experts(const Pass& pass, int sm_count, cudaStream_t stream);
cudaError_t LaunchF16Experts(const Pass& pass, int sm_count, cudaStream_t stream);

// y and weights to `outputs`.
cudaError_t LaunchFinalize(const Pass& pass, const RowMap& outputs, cudaStream_t stream);

}  // namespace expertd::gpu
