// Chooses each token's routes, and sorts the slots by expert.
//
// Atomics decide a slot's row among those of its expert, so the order differs from run to run. No
// result depends on it: the GEMM treats every row alike.
#include <cub/block/block_scan.cuh>

#include "kernels/cuda/arch/sm90/dependent_launch.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/routing/routing.h"
#include "kernels/cuda/routing/top_k.cuh"

namespace expertd::gpu {
namespace {

constexpr int kTopKWarps = 4;

// A warp has one token, and a lane one slot.
template <int kPerLane>
__global__ void __launch_bounds__(kTopKWarps* kWarpSize, 4)
    TopKKernel(const __grid_constant__ BatchParams params) {
  ReleaseNextKernel();
  if (blockIdx.x == 0) PrefetchRouterParameters(params, threadIdx.x);
  const int token = blockIdx.x * kTopKWarps + Uniform(threadIdx.x / kWarpSize);
  AwaitPreviousKernel();
  if (token >= params.tokens) return;
  const Route route = FindRoute<kPerLane>(params, params.logits, token, true);
  if (threadIdx.x % kWarpSize >= params.kind.top_k) return;
  const Plan& plan = params.plan;
  const int slot = token * params.kind.top_k + threadIdx.x % kWarpSize;
  plan.weights[slot] = route.weight;
  const int rank = route.expert == kNoExpert
                       ? 0
                       : atomicAdd(&plan.slots_of_expert[route.expert * kCounterStride], 1);
  plan.placements[slot] = {route.expert, rank};
}

// A counting sort. Every CTA scans the experts' counts, with thread e for expert e, and then each
// thread places one slot.
template <int kThreads>
__global__ void __launch_bounds__(kThreads) SortKernel(const __grid_constant__ BatchParams params) {
  using Scan = cub::BlockScan<std::int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  __shared__ int first_rows[kThreads];
  ReleaseNextKernel();
  const Plan& plan = params.plan;
  const int slot = blockIdx.x * kThreads + threadIdx.x;
  const int token = slot / params.kind.top_k;
  AwaitPreviousKernel();
  const int2 placement = token < params.tokens ? plan.placements[slot] : int2{};
  const int rows =
      threadIdx.x < params.held.count ? plan.slots_of_expert[threadIdx.x * kCounterStride] : 0;

  const int tiles = CeilDiv(rows, params.tile_tokens);
  std::int64_t before;  // Tiles in the high half, rows in the low.
  Scan(scan_storage).ExclusiveSum(std::int64_t{tiles} << 32 | rows, before);
  const ExpertRows record = {.expert = static_cast<int>(threadIdx.x),
                             .first_row = static_cast<int>(before),
                             .rows = rows,
                             .first_token_tile = static_cast<int>(before >> 32)};
  first_rows[threadIdx.x] = record.first_row;
#pragma unroll 1
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    plan.token_tiles[record.first_token_tile + tile] = record;
  }
  if (blockIdx.x == 0 && rows > 0 && params.routes.rows_of_expert != nullptr) {
    params.routes.rows_of_expert[threadIdx.x] = rows;
  }
  if (slot == kThreads - 1) *plan.num_tiles = record.first_token_tile + tiles;
  __syncthreads();

  if (token >= params.tokens) return;
  const int row = placement.x == kNoExpert ? -1 : first_rows[placement.x] + placement.y;
  plan.row_of_slot[slot] = row;
  if (row < 0) return;
  plan.token_of_row[row] = token;
  if (params.spec.weight_on_input) plan.weight_of_row[row] = plan.weights[slot];
}

}  // namespace

void LaunchTopK(const BatchParams& params, LaunchChain& chain) {
  const auto kernel =
      WithExpertsPerLane(params.spec, [](auto per_lane) { return TopKKernel<per_lane()>; });
  Launch(kernel, {dim3(CeilDiv(params.tokens, kTopKWarps)), kTopKWarps * kWarpSize}, chain, params);
}

void LaunchSort(const BatchParams& params, LaunchChain& chain) {
  constexpr int kUsualThreads = 256;
  const bool usual = params.held.count <= kUsualThreads;
  const int threads = usual ? kUsualThreads : kMaxExperts;
  Launch(usual ? SortKernel<kUsualThreads> : SortKernel<kMaxExperts>,
         {dim3(CeilDiv(params.tokens * params.kind.top_k, threads)), threads}, chain, params);
}

}  // namespace expertd::gpu
