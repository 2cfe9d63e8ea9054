// The kernels, one launcher a stage. All pointers are ones that the device can address.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/batch.h"
#include "kernels/cuda/layout.h"
#include "kernels/cuda/tiles.h"

namespace expertd::gpu {

// The kernels of one batch. Each but the first may start before the one ahead of it has finished,
// and must call AwaitPreviousKernel before it touches anything that the chain writes, unless
// it says how else that is ordered.
struct Chain {
  cudaStream_t stream = nullptr;
  int sm_count = 0;
  int launched = 0;
  cudaError_t error = cudaSuccess;  // The first one. No kernel is launched after it.
};

// Slots sorted by expert are "rows", and an expert's rows are cut into tiles. Each tile has a copy
// of its expert's record.
struct alignas(16) ExpertRows {
  int expert;  // Among those held.
  int first_row;
  int rows;
  int first_tile;
};

// Ints between two counters: atomics on one cache line would queue behind each other.
inline constexpr int kCounterStride = 32;

// The launches of the product kernel in one batch: two projections, routed and shared experts.
inline constexpr int kMostProductLaunches = 4;

// What the plan stage writes.
struct Plan {
  float* weights = nullptr;        // [slots]
  int2* placements = nullptr;      // [slots]: a slot's expert, and its rank among that expert's.
  int* row_of_slot = nullptr;      // [slots]; negative for a masked slot.
  int* token_of_row = nullptr;     // [slots]
  float* weight_of_row = nullptr;  // [slots]
  ExpertRows* tiles = nullptr;     // [most tiles]
  int* num_tiles = nullptr;        // [1]
  // The rest is zero between batches.
  // The up pairs that have finished, by tile, of the routed experts and of the shared one.
  int* routed_progress = nullptr;
  int* shared_progress = nullptr;
  int* slots_of_expert = nullptr;  // [E, kCounterStride]
  int* next_tickets = nullptr;     // [kMostProductLaunches, kCounterStride]
  float* few_logits = nullptr;     // [kFewLogits], awaited one by one: no logit has zero's bits.
};

// Rows [n, StrideOf(width)]. E4M3 rows have `scales`, and F16 rows have `row_scales`.
struct Matrix {
  std::byte* data = nullptr;
  int width = 0;
  DType dtype = DType::kBF16;
  float* scales = nullptr;  // One for each 128 elements.
  float* row_scales = nullptr;

  constexpr int row_bytes() const { return StrideOf(width) * static_cast<int>(SizeOf(dtype)); }
};

// A batch's routes, as the host sees them.
struct Routes {
  // [T, K]. What the caller brings is read. The rest is written, unless `ids` is null.
  std::int32_t* ids = nullptr;
  float* weights = nullptr;
  int* rows_of_expert = nullptr;  // [experts held], zero beforehand. Written unless it is null.
};

// One batch on one layer. A pointer to something that the layer lacks is null.
struct Pass {
  LayerSpec spec;
  RouterShape router_shape;
  BatchKind kind;
  ExpertRange held;
  int tokens = 0;
  Regime regime = Regime::kNarrow;  // Of the routed experts.
  int tile_tokens = 0;
  Plan plan;
  float* logits = nullptr;  // [T, router_shape.rows]
  Routes routes;
  const std::byte* router = nullptr;
  const float* router_bias = nullptr;
  const float* selection_bias = nullptr;
  const float* expert_scales = nullptr;
  const float* output_gain = nullptr;
};

// Consecutive tokens of a batch that lie in several buffers, each of its own type.
struct RowMap {
  struct Part {
    std::byte* data = nullptr;
    const float* scales = nullptr;  // For F8_E4M3: [tokens, width / 128 rounded up].
    int first_token = 0;
    DType dtype = DType::kBF16;
  };
  static constexpr int kMaxParts = 32;

  int width = 0;
  int stride = 0;  // In elements.
  int end_token = 0;
  int num_parts = 0;
  std::array<Part, kMaxParts> parts;
};

// One factor of a product, row-major, in the Encoding of the packed shape's format.
struct UnpackedMatrix {
  MatrixShape shape;
  Encoding encoding;
  int factor = 0;
  const std::byte* codes = nullptr;
  const float* scales = nullptr;
  const float* bias = nullptr;
};

// Both pack into zeroed memory.
void LaunchPack(const UnpackedMatrix& matrix, const PackedShape& shape, std::byte* packed,
                Chain& chain);
void LaunchPackRouter(const LayerSpec& spec, const float* router, std::byte* packed, Chain& chain);

// Raises `most_bytes` to the size of the largest of `count` BF16 pairs, once squeezed.
void LaunchSurvey(const std::byte* plain_pairs, int count, int* most_bytes, Chain& chain);
// `pair_bytes` must be no less than that, and a multiple of 16.
void LaunchSqueeze(const std::byte* plain_pairs, int count, int pair_bytes, std::byte* pairs,
                   Chain& chain);

// Gathers `inputs` into `target` [T, stride], rounded to `dtype`.
void LaunchIngest(const RowMap& inputs, void* target, DType dtype, int stride, Chain& chain);

// Gathers `inputs` into `target` as F16 with a RowScale for each row.
void LaunchScaleRows(const RowMap& inputs, const Matrix& target, Chain& chain);

// Work on whole rows, in the order of the fields. Each part is done if its pointer is set.
struct RowWork {
  Matrix rows;  // F16 rows are only read.
  Norm norm;    // If enabled, the rows are normalised in place...
  const float* gain = nullptr;
  float* inverse_rms = nullptr;  // ...unless this [T] takes the factor instead.
  const float* gate_weights = nullptr;
  float* gates = nullptr;  // [T]: sigmoid(gate_weights . row)
  Matrix quantized;
};
void LaunchRowWork(const RowWork& work, int tokens, Chain& chain);

// The router's input, which must be complete before the chain starts, to logits.
void LaunchRouter(const Pass& pass, const Matrix& input, const float* inverse_rms, Chain& chain);

// Logits, or the caller's routes, to the plan, in two steps. Not needed in Regime::kFew.
void LaunchSelect(const Pass& pass, Chain& chain);
void LaunchPlace(const Pass& pass, Chain& chain);

// output = activation(row_weight * matrix * input + bias), for all tokens or by the plan. The input
// of a routed product has a row for each token if it is activated, and otherwise for each slot.
struct ProductWork {
  const HeldMatrix* matrices = nullptr;  // One for each expert held, or just one.
  PackedShape shape;
  Matrix input;
  Matrix output;
  bool routed = false;
  bool activated = false;
  int item_pairs = 0;  // The tile's, or fewer if that spreads the work better.
  // By tile. An activated product counts its finished pairs here, and the next awaits them.
  int* progress = nullptr;
  int awaited_pairs = 0;
};

// Products of one format that share a launch. One that awaits another comes after it.
struct ProductList {
  std::array<ProductWork, 4> products;
  int count = 0;
  bool routed = false;  // Whether any is.
  Regime regime = Regime::kNarrow;
  int* next_ticket = nullptr;
};

// One function a weight format.
void LaunchBf16Products(const Pass& pass, const ProductList& list, Chain& chain);
void LaunchF16Products(const Pass& pass, const ProductList& list, Chain& chain);
void LaunchFp8Products(const Pass& pass, const ProductList& list, Chain& chain);
void LaunchMxfp4Products(const Pass& pass, const ProductList& list, Chain& chain);

// For each token: the weighted sum of its routes' rows, or just its own row, plus its gated row of
// `shared` if there is one.
struct Sum {
  Matrix rows;
  bool routed = false;
  Matrix shared;
  const float* gates = nullptr;
  bool ends_batch = false;
};

// It must follow a product kernel, or itself.
void LaunchFinalize(const Pass& pass, const Sum& sum, const RowMap& outputs, Chain& chain);

}  // namespace expertd::gpu
