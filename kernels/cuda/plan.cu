// Chooses each token's routes and sorts the slots by expert. A warp has one token, a lane one slot.
//
// Atomics decide a slot's row among those of its expert, so the order differs from run to run. No
// result depends on it: the product treats every row alike.
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/stages.h"
#include "kernels/cuda/top_k.cuh"

namespace expertd::gpu {
namespace {

constexpr int kThreads = kMaxExperts;  // Thread e also keeps the books of expert e.
constexpr int kTokensPerBlock = kThreads / kWarpSize;

struct Slot {
  __device__ explicit Slot(const Pass& pass)
      : token(blockIdx.x * kTokensPerBlock + threadIdx.x / kWarpSize),
        index(token * pass.top_k + threadIdx.x % kWarpSize),
        exists(token < pass.tokens && threadIdx.x % kWarpSize < pass.top_k) {}

  int token;
  int index;
  bool exists;
};

// Gives this thread's slot its row. `rows` is the whole batch's count for this thread's expert.
__device__ void PlaceSlot(const Pass& pass, const Slot& slot, int expert, int rank, int rows) {
  using Scan = cub::BlockScan<std::int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan_storage;
  __shared__ int first_rows[kMaxExperts];
  const Scratch& scratch = pass.scratch;

  const int tiles =
      pass.wide ? CeilDiv(rows, WideTile::kTokens) : CeilDiv(rows, NarrowTile::kTokens);
  std::int64_t before;  // Tiles in the high half, rows in the low.
  Scan(scan_storage).ExclusiveSum(std::int64_t{tiles} << 32 | rows, before);
  const ExpertRows record = {.expert = static_cast<int>(threadIdx.x),
                             .first_row = static_cast<int>(before),
                             .rows = rows,
                             .first_tile = static_cast<int>(before >> 32)};
  first_rows[threadIdx.x] = record.first_row;
  if (blockIdx.x == 0) {
    for (int tile = record.first_tile; tile < record.first_tile + tiles; ++tile) {
      scratch.tiles[tile] = record;
      scratch.finished_up_items[tile] = 0;
    }
    if (threadIdx.x == kThreads - 1) *scratch.num_tiles = record.first_tile + tiles;
  }
  __syncthreads();

  if (!slot.exists) return;
  const int row = expert == kNoExpert ? -1 : first_rows[expert] + rank;
  scratch.row_of_slot[slot.index] = row;
  if (row >= 0) scratch.token_of_row[row] = slot.token;
}

// Finds the routes and counts them. A lone block knows the totals, and goes on to place them.
template <int kPerLane>
__global__ void __launch_bounds__(kThreads) SelectKernel(const __grid_constant__ Pass pass) {
  __shared__ int counts[kMaxExperts];
  const Scratch& scratch = pass.scratch;
  const Slot slot(pass);
  ReleaseNextKernel();
  counts[threadIdx.x] = 0;
  __syncthreads();
  AwaitPreviousKernel();

  Route route;
  if (pass.caller_routes) {
    if (slot.exists) route = {pass.ids[slot.index], pass.weights[slot.index]};
  } else if (slot.token < pass.tokens) {
    route =
        ChooseRoute<kPerLane>(pass.spec, scratch.logits + slot.token * pass.geometry.router_rows);
    if (slot.exists && pass.ids != nullptr) {
      pass.ids[slot.index] = route.expert;
      pass.weights[slot.index] = route.weight;
    }
  }
  if (slot.exists) scratch.weights[slot.index] = route.weight;
  const int rank = route.expert == kNoExpert ? 0 : atomicAdd(&counts[route.expert], 1);
  __syncthreads();

  const int count = counts[threadIdx.x];
  if (gridDim.x == 1) return PlaceSlot(pass, slot, route.expert, rank, count);
  if (count > 0) {
    counts[threadIdx.x] = atomicAdd(&scratch.slots_of_expert[threadIdx.x * kCounterStride], count);
  }
  __syncthreads();
  if (slot.exists) {
    const int earlier = route.expert == kNoExpert ? 0 : counts[route.expert];
    scratch.placements[slot.index] = {route.expert, earlier + rank};
  }
}

__global__ void __launch_bounds__(kThreads) PlaceKernel(const __grid_constant__ Pass pass) {
  const Slot slot(pass);
  ReleaseNextKernel();
  AwaitPreviousKernel();
  const int2 placement = slot.exists ? pass.scratch.placements[slot.index] : int2{};
  const int rows = threadIdx.x < pass.spec.num_experts
                       ? pass.scratch.slots_of_expert[threadIdx.x * kCounterStride]
                       : 0;
  PlaceSlot(pass, slot, placement.x, placement.y, rows);
}

}  // namespace

cudaError_t LaunchPlan(const Pass& pass, cudaStream_t stream) {
  const int per_lane = CeilDiv(pass.spec.num_experts, kWarpSize);
  const auto select = per_lane <= 4    ? SelectKernel<4>
                      : per_lane <= 12 ? SelectKernel<12>
                                       : SelectKernel<kMaxExperts / kWarpSize>;
  // A batch's first kernel never overlaps the batch before, whose end resets the counters.
  LaunchShape shape = {.grid = dim3(CeilDiv(pass.tokens, kTokensPerBlock)),
                       .threads = kThreads,
                       .overlap_previous = !pass.caller_routes};
  const cudaError_t error = Launch(select, shape, stream, pass);
  if (error != cudaSuccess || shape.grid.x == 1) return error;
  shape.overlap_previous = true;
  return Launch(PlaceKernel, shape, stream, pass);
}

}  // namespace expertd::gpu
