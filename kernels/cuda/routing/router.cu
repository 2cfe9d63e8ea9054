// The router's logits.
//
// It is a split-K GEMM: the k-tiles are cut into eight splits, whose sums are then added in order.
// Both kernels do just that, sixteen inputs to an MMA, so a logit's bits do not depend on T.
#include <cuda_bf16.h>

#include "kernels/cuda/arch/sm80/async_copy.cuh"
#include "kernels/cuda/arch/sm80/mma.cuh"
#include "kernels/cuda/arch/sm90/dependent_launch.cuh"
#include "kernels/cuda/arch/sm90/tma.cuh"
#include "kernels/cuda/arch/sm90/wgmma.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/routing/routing.h"

namespace expertd::gpu {
namespace {

constexpr int kSplits = 8;

struct Operands {
  const std::byte* input;
  const float* row_scales;
  const float* inverse_rms;
};

template <typename Element>
__device__ float FactorOf(const BatchParams& params, const Operands& operands, int token) {
  const bool normed = operands.inverse_rms != nullptr && token < params.tokens;
  float factor = normed ? operands.inverse_rms[token] : 1;
  if constexpr (std::is_same_v<Element, __half>) {
    factor *= operands.row_scales[min(token, params.tokens - 1)];
  }
  return params.spec.router.logit_scale * factor;
}

__device__ float BiasOf(const BatchParams& params, int expert) {
  return params.router_bias != nullptr && expert < params.spec.num_experts
             ? params.router_bias[expert]
             : 0;
}

// Never positive zero: see Plan::few_logits.
__device__ float Logit(float sum, float factor, float bias) {
  const float logit = fmaf(sum, factor, bias);
  return logit == 0 ? -0.0F : logit;
}

// A lane's quarter of one k-tile of one row, straight from global memory. That is not the order in
// which an MMA numbers its inputs, but both operands are permuted alike, so the sum is the same.
struct RowPiece {
  // `stride` bytes lie between the inputs of two MMAs.
  __device__ void Load(const std::byte* first, int stride) {
#pragma unroll
    for (int k = 0; k < kMmasPerKTile; ++k) {
      fours[k] = reinterpret_cast<const uint2*>(first + k * stride)[threadIdx.x % kQuadLanes];
    }
  }

  uint2 fours[kMmasPerKTile];
};

// For few tokens, with a warp for each split. Experts are the MMA's 16 rows, and a CTA has
// kFragments times 8 tokens.
template <typename Element, int kFragments>
__global__ void __launch_bounds__(kSplits* kWarpSize, 1)
    WarpRouterKernel(const __grid_constant__ BatchParams params, Operands operands) {
  constexpr int kExperts = kFragments == 1 ? 8 : 16;  // Half the rows make twice the CTAs.
  constexpr int kTokens = kFragmentWidth * kFragments;
  constexpr int kGroupRows = RouterLayout::kGroupRows;
  constexpr int kGroups = kExperts / kGroupRows;
  constexpr int kInFlight = 4;  // K-tiles.
  __shared__ float splits[kSplits][kTokens][kExperts];
  ReleaseNextKernel();
  const RouterLayout& layout = params.router_layout;
  const int row_bytes = layout.row_bytes();
  const int k_tiles = row_bytes / kKTileBytes;
  const int split = Uniform(threadIdx.x / kWarpSize);
  const int split_k_tiles = CeilDiv(k_tiles, kSplits);
  const int end = min((split + 1) * split_k_tiles, k_tiles);
  const int quad = threadIdx.x % kWarpSize / kQuadLanes;
  const int first_token = blockIdx.y * kTokens;
  const int first_expert = blockIdx.x * kExperts;
  if (threadIdx.x == 0 && blockIdx.y == 0) {
    TmaPrefetchToL2(params.router + first_expert * row_bytes, kExperts * row_bytes);
  }
  const int expert = first_expert + threadIdx.x % kExperts;
  const float bias = BiasOf(params, expert);

  float sums[kFragments][4] = {};
  for (int term = 0; term < layout.terms; ++term) {
    for (int first = split * split_k_tiles; first < end; first += kInFlight) {
      RowPiece w[kInFlight][kGroups];
      RowPiece x[kInFlight][kFragments];
#pragma unroll
      for (int s = 0; s < kInFlight; ++s) {
        const int k_tile = first + s;
        if (k_tile >= end) break;
#pragma unroll
        for (int i = 0; i < kGroups; ++i) {
          w[s][i].Load(params.router +
                           layout.OffsetOf(term, first_expert + kGroupRows * i + quad, 0) +
                           k_tile * kGroupRows * kKTileBytes,
                       RouterLayout::kGroupMmaBytes);
        }
#pragma unroll
        for (int i = 0; i < kFragments; ++i) {
          const std::int64_t token =
              min(first_token + kFragmentWidth * i + quad, params.tokens - 1);
          x[s][i].Load(operands.input + token * row_bytes + k_tile * kKTileBytes, kMmaKBytes);
        }
      }
#pragma unroll
      for (int s = 0; s < kInFlight; ++s) {
        if (first + s >= end) break;
#pragma unroll
        for (int k = 0; k < kMmasPerKTile; ++k) {
          const uint2 top = w[s][0].fours[k];
          const uint2 bottom = w[s][kGroups - 1].fours[k];
#pragma unroll
          for (int j = 0; j < kFragments; ++j) {
            WarpMma<Element>(sums[j], {top.x, bottom.x, top.y, bottom.y}, x[s][j].fours[k]);
          }
        }
      }
    }
  }
#pragma unroll
  for (int j = 0; j < kFragments; ++j) {
    ForEachInFragment([&](int half, int c) {
      if (half >= kGroups) return;
      const int token = j * kFragmentWidth + AccumulatorColumn() + c;
      splits[split][token][half * kGroupRows + quad] = sums[j][2 * half + c];
    });
  }
  __syncthreads();

  if (operands.inverse_rms != nullptr) AwaitPreviousKernel();
  for (int i = threadIdx.x; i < kTokens * kExperts; i += blockDim.x) {
    float sum = 0;
#pragma unroll
    for (const auto& of_split : splits) sum += of_split[i / kExperts][i % kExperts];
    const int token = first_token + i / kExperts;
    if (token >= params.tokens) break;
    params.logits[token * layout.rows + expert] =
        Logit(sum, FactorOf<Element>(params, operands, token), bias);
  }
  AwaitPreviousKernel();  // So that whoever awaits this kernel has awaited that one too.
}

// For many tokens: a CTA has kSide of them, 64 to a warpgroup, and kSide experts.
template <int kSide>
struct TileRouter {
  static constexpr int kThreads = kSide / kMmaRows * kWarpgroupSize;
  static constexpr int kSharedBytes = 192 << 10;
  static constexpr int kStages = kSharedBytes / (2 * kSide * kKTileBytes);
  static constexpr int kAhead = kStages - 2;
  struct alignas(kSwizzleBytes) Stage {
    std::byte tokens[kSide][kKTileBytes];
    std::byte experts[kSide][kKTileBytes];
  };

  // Where the reduction has got to.
  struct Position {
    // Gives whether that ended a split.
    __device__ bool Advance(int k_tiles, int terms) {
      const int split_k_tiles = CeilDiv(k_tiles, kSplits);
      if (++k_tile < min(first + split_k_tiles, k_tiles)) return false;
      if (++term == terms) {
        term = 0;
        first += split_k_tiles;
      }
      k_tile = first;
      return term == 0;
    }

    int first = 0;  // The split's first k-tile.
    int term = 0;
    int k_tile = 0;
  };

  // One thread's share in filling the stages. Rows past the end repeat the last.
  class Copier {
   public:
    __device__ Copier(const BatchParams& params, const std::byte* input)
        : layout_(params.router_layout) {
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        const int row = threadIdx.x / kChunksPerRow + i * kSide / kTurns;
        const std::int64_t token = min(blockIdx.y * kSide + row, params.tokens - 1);
        const int expert = min(blockIdx.x * kSide + row, layout_.rows - 1);
        tokens_[i] =
            input + token * layout_.row_bytes() + threadIdx.x % kChunksPerRow * kChunkBytes;
        experts_[i] =
            params.router + layout_.OffsetOf(0, expert, threadIdx.x % kChunksPerRow * kChunkBytes);
      }
    }

    __device__ void Copy(Position at, Stage& stage) const {
      const unsigned token_offset = at.k_tile * kKTileBytes;
      const unsigned expert_offset =
          layout_.OffsetOf(at.term, 0, 0) + RouterLayout::kGroupRows * token_offset;
      const int first = SwizzledOffset(threadIdx.x / kChunksPerRow, threadIdx.x % kChunksPerRow);
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        CopyAsyncIf<kChunkBytes>(true, SharedAddress(stage.tokens[i * kSide / kTurns]) + first,
                                 tokens_[i] + token_offset);
        CopyAsyncIf<kChunkBytes>(true, SharedAddress(stage.experts[i * kSide / kTurns]) + first,
                                 experts_[i] + expert_offset);
      }
    }

   private:
    static constexpr int kTurns = kChunksPerRow * kSide / kThreads;

    const RouterLayout& layout_;
    const std::byte* tokens_[kTurns];
    const std::byte* experts_[kTurns];
  };
};

template <typename Element, int kSide>
__global__ void __launch_bounds__(TileRouter<kSide>::kThreads, 1)
    TileRouterKernel(const __grid_constant__ BatchParams params, Operands operands) {
  using Router = TileRouter<kSide>;
  extern __shared__ __align__(kSwizzleBytes) std::byte shared_memory[];
  auto* stages = reinterpret_cast<Router::Stage*>(shared_memory);
  ReleaseNextKernel();
  const int k_tiles = params.router_layout.row_bytes() / kKTileBytes;
  const int terms = params.router_layout.terms;
  const int warp = Uniform(threadIdx.x / kWarpSize);
  typename Router::Position copied;
  typename Router::Position summed;
  const typename Router::Copier copier(params, operands.input);
  unsigned turns_copied = 0;
  const auto copy_next = [&] {
    if (turns_copied < k_tiles * terms) {
      copier.Copy(copied, stages[turns_copied++ % Router::kStages]);
      copied.Advance(k_tiles, terms);
    }
    CommitAsyncCopies();
  };
  for (int i = 0; i < Router::kAhead; ++i) copy_next();

  Accumulator total = {};
  for (unsigned turn = 0; turn < k_tiles * terms;) {
    Accumulator split[1];
    Clear(split);
    do {
      AwaitAsyncCopies<Router::kAhead - 1>();
      FenceAsyncProxy();
      __syncthreads();
      const auto& stage = stages[turn++ % Router::kStages];
      WgmmaKTile<Element, kSide>(split, stage.tokens[warp / kWarpsPerWarpgroup * kMmaRows],
                                 stage.experts, true);
      copy_next();
      WgmmaWait<1>();
    } while (!summed.Advance(k_tiles, terms));
    WgmmaWait<0>();
    FenceAccumulator(split[0]);
#pragma unroll
    for (int j = 0; j < kSide / kFragmentWidth; ++j) {
      ForEachInFragment([&](int half, int c) { total.at[j][half][c] += split[0].at[j][half][c]; });
    }
  }

  AwaitPreviousKernel();
  const int first_token = blockIdx.y * kSide + warp / kWarpsPerWarpgroup * kMmaRows;
  const int tokens[2] = {first_token + AccumulatorRow(0), first_token + AccumulatorRow(1)};
  const float factors[2] = {FactorOf<Element>(params, operands, tokens[0]),
                            FactorOf<Element>(params, operands, tokens[1])};
  const int rows = params.router_layout.rows;
#pragma unroll
  for (int j = 0; j < kSide / kFragmentWidth; ++j) {
    const int expert = blockIdx.x * kSide + j * kFragmentWidth + AccumulatorColumn();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 two = {Logit(total.at[j][half][0], factors[half], BiasOf(params, expert)),
                          Logit(total.at[j][half][1], factors[half], BiasOf(params, expert + 1))};
      if (tokens[half] < params.tokens && expert < rows) {
        *reinterpret_cast<float2*>(&params.logits[tokens[half] * rows + expert]) = two;
      }
    }
  }
}

template <typename Element>
void LaunchFor(const BatchParams& params, const Operands& operands, LaunchChain& chain) {
  const auto grid = [&](int experts, int tokens) {
    return dim3(CeilDiv(params.spec.num_experts, experts), CeilDiv(params.tokens, tokens));
  };
  const auto waves = [&](dim3 ctas) {
    return static_cast<float>(ctas.x * ctas.y) / chain.sm_count;
  };
  const auto by_tiles = [&]<int kSide>() {
    using Router = TileRouter<kSide>;
    constexpr int kBytes = Router::kSharedBytes;
    AllowSharedMemory<TileRouterKernel<Element, kSide>, kBytes>(chain);
    Launch(TileRouterKernel<Element, kSide>, {grid(kSide, kSide), Router::kThreads, kBytes}, chain,
           params, operands);
  };
  // Each SM can read only so fast, so the best tile is the smallest that takes few waves.
  if (waves(grid(8, 8)) <= 1) {
    Launch(WarpRouterKernel<Element, 1>, {grid(8, 8), kSplits * kWarpSize}, chain, params,
           operands);
  } else if (waves(grid(16, 32)) <= 2) {
    Launch(WarpRouterKernel<Element, 4>, {grid(16, 32), kSplits * kWarpSize}, chain, params,
           operands);
  } else if (waves(grid(64, 64)) <= 1) {
    by_tiles.template operator()<64>();
  } else {
    by_tiles.template operator()<128>();
  }
}

}  // namespace

void LaunchRouter(const BatchParams& params, const Matrix& input, const float* inverse_rms,
                  LaunchChain& chain) {
  const auto launch =
      params.spec.compute_type == DType::kF16 ? LaunchFor<__half> : LaunchFor<__nv_bfloat16>;
  launch(params, {input.data, input.row_scales, inverse_rms}, chain);
}

}  // namespace expertd::gpu
