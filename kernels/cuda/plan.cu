// Chooses each token's routes and sorts the slots by expert. A warp has one token, a lane one slot.
//
// Atomics decide a slot's row among those of its expert, so the order differs from run to run. No
// result depends on it: the product treats every row alike.
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/stages.h"
#include "kernels/cuda/tiles.h"
#include "kernels/cuda/top_k.cuh"

namespace expertd::gpu {
namespace {

constexpr int kThreads = kMaxExperts;  // Thread e also keeps the books of expert e.
constexpr int kTokensPerBlock = kThreads / kWarpSize;

struct Slot {
  __device__ explicit Slot(const Pass& pass)
      : token(blockIdx.x * kTokensPerBlock + threadIdx.x / kWarpSize),
        index(token * pass.kind.top_k + threadIdx.x % kWarpSize),
        exists(token < pass.tokens && threadIdx.x % kWarpSize < pass.kind.top_k) {}

  int token;
  int index;
  bool exists;
};

// Gives this thread's slot its row. `rows` is the whole batch's count for this thread's expert.
__device__ void PlaceSlot(const Pass& pass, const Slot& slot, Route route, int rank, int rows) {
  using Scan = cub::BlockScan<std::int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  __shared__ int first_rows[kMaxExperts];
  const Plan& plan = pass.plan;

  const int tiles = CeilDiv(rows, pass.tile_tokens);
  std::int64_t before;  // Tiles in the high half, rows in the low.
  Scan(scan_storage).ExclusiveSum(std::int64_t{tiles} << 32 | rows, before);
  const ExpertRows record = {.expert = static_cast<int>(threadIdx.x),
                             .first_row = static_cast<int>(before),
                             .rows = rows,
                             .first_tile = static_cast<int>(before >> 32)};
  first_rows[threadIdx.x] = record.first_row;
  if (blockIdx.x == 0) {
    for (int tile = record.first_tile; tile < record.first_tile + tiles; ++tile) {
      plan.tiles[tile] = record;
    }
    if (threadIdx.x == kThreads - 1) *plan.num_tiles = record.first_tile + tiles;
  }
  __syncthreads();

  if (!slot.exists) return;
  const int row = route.expert == kNoExpert ? -1 : first_rows[route.expert] + rank;
  plan.row_of_slot[slot.index] = row;
  if (row < 0) return;
  plan.token_of_row[row] = slot.token;
  if (pass.spec.weight_on_input) plan.weight_of_row[row] = route.weight;
}

// Finds the routes and counts them. A lone block knows the totals, and goes on to place them.
template <int kPerLane>
__global__ void __launch_bounds__(kThreads, 1) SelectKernel(const __grid_constant__ Pass pass) {
  __shared__ int counts[kMaxExperts];
  const Plan& plan = pass.plan;
  const Slot slot(pass);
  ReleaseNextKernel();
  counts[threadIdx.x] = 0;
  if (threadIdx.x < pass.spec.num_experts) {
    PrefetchToL2(pass.selection_bias, threadIdx.x * sizeof(float));
    PrefetchToL2(pass.expert_scales, threadIdx.x * sizeof(float));
  }
  __syncthreads();
  AwaitPreviousKernel();

  const Route route =
      slot.token < pass.tokens ? FindRoute<kPerLane>(pass, pass.logits, slot.token, true) : Route{};
  if (slot.exists) plan.weights[slot.index] = route.weight;
  const int rank = route.expert == kNoExpert ? 0 : atomicAdd(&counts[route.expert], 1);
  __syncthreads();

  const int count = counts[threadIdx.x];
  if (gridDim.x == 1) return PlaceSlot(pass, slot, route, rank, count);
  if (count > 0) {
    counts[threadIdx.x] = atomicAdd(&plan.slots_of_expert[threadIdx.x * kCounterStride], count);
  }
  __syncthreads();
  if (slot.exists) {
    const int earlier = route.expert == kNoExpert ? 0 : counts[route.expert];
    plan.placements[slot.index] = {route.expert, earlier + rank};
  }
}

__global__ void __launch_bounds__(kThreads) PlaceKernel(const __grid_constant__ Pass pass) {
  const Slot slot(pass);
  ReleaseNextKernel();
  AwaitPreviousKernel();
  const int2 placement = slot.exists ? pass.plan.placements[slot.index] : int2{};
  const int rows =
      threadIdx.x < pass.held.count ? pass.plan.slots_of_expert[threadIdx.x * kCounterStride] : 0;
  const float weight = slot.exists ? pass.plan.weights[slot.index] : 0;
  PlaceSlot(pass, slot, {placement.x, weight}, placement.y, rows);
}

}  // namespace

void LaunchPlan(const Pass& pass, Chain& chain) {
  const auto select =
      WithExpertsPerLane(pass.spec, [](auto per_lane) { return SelectKernel<per_lane()>; });
  const LaunchShape shape = {dim3(CeilDiv(pass.tokens, kTokensPerBlock)), kThreads};
  Launch(select, shape, chain, pass);
  if (shape.grid.x > 1) Launch(PlaceKernel, shape, chain, pass);
}

}  // namespace expertd::gpu
