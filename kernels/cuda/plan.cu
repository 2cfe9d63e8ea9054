// Chooses each token's routes, and sorts the slots by expert.
//
// Atomics decide a slot's row among those of its expert, so the order differs from run to run. No
// result depends on it: the product treats every row alike.
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/stages.h"
#include "kernels/cuda/top_k.cuh"

namespace expertd::gpu {
namespace {

constexpr int kSelectWarps = 4;

// A warp has one token, and a lane one slot.
template <int kPerLane>
__global__ void __launch_bounds__(kSelectWarps* kWarpSize, 4)
    SelectKernel(const __grid_constant__ Pass pass) {
  ReleaseNextKernel();
  if (blockIdx.x == 0) PrefetchRouterParameters(pass, threadIdx.x);
  const int token = blockIdx.x * kSelectWarps + Uniform(threadIdx.x / kWarpSize);
  AwaitPreviousKernel();
  if (token >= pass.tokens) return;
  const Route route = FindRoute<kPerLane>(pass, pass.logits, token, true);
  if (threadIdx.x % kWarpSize >= pass.kind.top_k) return;
  const Plan& plan = pass.plan;
  const int slot = token * pass.kind.top_k + threadIdx.x % kWarpSize;
  plan.weights[slot] = route.weight;
  const int rank = route.expert == kNoExpert
                       ? 0
                       : atomicAdd(&plan.slots_of_expert[route.expert * kCounterStride], 1);
  plan.placements[slot] = {route.expert, rank};
}

// A thread has one slot, and thread e of every block also keeps the books of expert e.
template <int kThreads>
__global__ void __launch_bounds__(kThreads) PlaceKernel(const __grid_constant__ Pass pass) {
  using Scan = cub::BlockScan<std::int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  __shared__ int first_rows[kThreads];
  ReleaseNextKernel();
  const Plan& plan = pass.plan;
  const int slot = blockIdx.x * kThreads + threadIdx.x;
  const int token = slot / pass.kind.top_k;
  AwaitPreviousKernel();
  const int2 placement = token < pass.tokens ? plan.placements[slot] : int2{};
  const int rows =
      threadIdx.x < pass.held.count ? plan.slots_of_expert[threadIdx.x * kCounterStride] : 0;

  const int tiles = CeilDiv(rows, pass.tile_tokens);
  std::int64_t before;  // Tiles in the high half, rows in the low.
  Scan(scan_storage).ExclusiveSum(std::int64_t{tiles} << 32 | rows, before);
  const ExpertRows record = {.expert = static_cast<int>(threadIdx.x),
                             .first_row = static_cast<int>(before),
                             .rows = rows,
                             .first_tile = static_cast<int>(before >> 32)};
  first_rows[threadIdx.x] = record.first_row;
#pragma unroll 1
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x)
    plan.tiles[record.first_tile + tile] = record;
  if (blockIdx.x == 0 && rows > 0 && pass.routes.rows_of_expert != nullptr) {
    pass.routes.rows_of_expert[threadIdx.x] = rows;
  }
  if (slot == kThreads - 1) *plan.num_tiles = record.first_tile + tiles;
  __syncthreads();

  if (token >= pass.tokens) return;
  const int row = placement.x == kNoExpert ? -1 : first_rows[placement.x] + placement.y;
  plan.row_of_slot[slot] = row;
  if (row < 0) return;
  plan.token_of_row[row] = token;
  if (pass.spec.weight_on_input) plan.weight_of_row[row] = plan.weights[slot];
}

}  // namespace

void LaunchSelect(const Pass& pass, Chain& chain) {
  const auto kernel =
      WithExpertsPerLane(pass.spec, [](auto per_lane) { return SelectKernel<per_lane()>; });
  Launch(kernel, {dim3(CeilDiv(pass.tokens, kSelectWarps)), kSelectWarps * kWarpSize}, chain, pass);
}

void LaunchPlace(const Pass& pass, Chain& chain) {
  const int threads = pass.held.count <= 256 ? 256 : kMaxExperts;
  Launch(threads == 256 ? PlaceKernel<256> : PlaceKernel<kMaxExperts>,
         {dim3(CeilDiv(pass.tokens * pass.kind.top_k, threads)), threads}, chain, pass);
}

}  // namespace expertd::gpu
