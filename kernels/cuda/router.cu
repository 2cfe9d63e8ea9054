// The router's logits.
//
// The reduction is split in eight: part p sums steps p, p + 8, ..., and the parts are then added in
// order. Both kernels do just that, sixteen terms to an instruction, so a logit's bits do not
// depend on T.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/stages.h"
#include "kernels/cuda/wgmma.cuh"

namespace expertd::gpu {
namespace {

constexpr int kParts = 8;

struct Operands {
  const std::byte* input;
  const float* inverse_rms;
};

__device__ void StoreLogit(const Pass& pass, const Operands& operands, int token, int expert,
                           float sum) {
  if (token >= pass.tokens || expert >= pass.router_shape.rows) return;
  const bool biased = pass.router_bias != nullptr && expert < pass.spec.num_experts;
  const float factor =
      pass.spec.router.logit_scale * (operands.inverse_rms ? operands.inverse_rms[token] : 1);
  const float logit = fmaf(sum, factor, biased ? pass.router_bias[expert] : 0);
  pass.logits[token * pass.router_shape.rows + expert] =
      logit == 0 ? -0.0F : logit;  // See few_logits.
}

// A lane's quarter of one step of one row, straight from global memory. Both operands shuffle each
// instruction's terms alike, which its sum does not mind.
struct Fragment {
  // `stride` bytes lie between two instructions' terms.
  __device__ void Load(const std::byte* first, int stride) {
#pragma unroll
    for (int k = 0; k < kProductsPerStep; ++k) {
      fours[k] = reinterpret_cast<const uint2*>(first + k * stride)[threadIdx.x % 4];
    }
  }

  uint2 fours[kProductsPerStep];
};

// For few tokens, with a warp for each part. Experts are the product's 16 rows, and a block has
// 8 * kRuns tokens.
template <typename Element, int kRuns>
__global__ void __launch_bounds__(kParts* kWarpSize, 1)
    WarpRouterKernel(const __grid_constant__ Pass pass, Operands operands) {
  constexpr int kExperts = kRuns == 1 ? 8 : 16;  // Half the rows make twice the blocks.
  constexpr int kInFlight = kRuns == 1 ? 8 : 4;
  __shared__ float parts[kParts][8 * kRuns][kExperts];
  ReleaseNextKernel();
  const RouterShape& shape = pass.router_shape;
  const int row_bytes = 2 * shape.stride;
  const int steps = row_bytes / kStepBytes;
  const int part = Uniform(threadIdx.x / kWarpSize);
  const int group = threadIdx.x % kWarpSize / 4;
  const int first_token = blockIdx.y * 8 * kRuns;
  const int first_expert = blockIdx.x * kExperts;
  if (threadIdx.x == 0 && blockIdx.y == 0) {
    PrefetchBulkToL2(pass.router + first_expert * row_bytes, kExperts * row_bytes);
    PrefetchToL1(pass.router_bias, first_expert * sizeof(float));
  }

  float sums[kRuns][4] = {};
  for (int term = 0; term < shape.terms; ++term) {
    for (int first = part; first < steps; first += kParts * kInFlight) {
      Fragment w[kInFlight][kExperts / 8];
      Fragment x[kInFlight][kRuns];
#pragma unroll
      for (int s = 0; s < kInFlight; ++s) {
        const int step = first + s * kParts;
        if (step >= steps) break;
#pragma unroll
        for (int i = 0; i < kExperts / 8; ++i) {
          w[s][i].Load(pass.router + shape.OffsetOf(term, first_expert + 8 * i + group, 0) +
                           step * 8 * kStepBytes,
                       256);
        }
#pragma unroll
        for (int i = 0; i < kRuns; ++i) {
          const std::int64_t token = min(first_token + 8 * i + group, pass.tokens - 1);
          x[s][i].Load(operands.input + token * row_bytes + step * kStepBytes, 32);
        }
      }
#pragma unroll
      for (int s = 0; s < kInFlight; ++s) {
        if (first + s * kParts >= steps) break;
#pragma unroll
        for (int i = 0; i < kProductsPerStep * kRuns; ++i) {
          const uint2 top = w[s][0].fours[i / kRuns];
          const uint2 bottom = w[s][kExperts / 8 - 1].fours[i / kRuns];
          WarpProduct<Element>(sums[i % kRuns], {top.x, bottom.x, top.y, bottom.y},
                               x[s][i % kRuns].fours[i / kRuns]);
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kRuns * kExperts / 4; ++i) {
    const int run = i % kRuns, sum = i / kRuns;
    parts[part][8 * run + threadIdx.x % 4 * 2 + sum % 2][sum / 2 * 8 + group] = sums[run][sum];
  }
  __syncthreads();

  if (operands.inverse_rms != nullptr) AwaitPreviousKernel();
  for (int i = threadIdx.x; i < 8 * kRuns * kExperts; i += blockDim.x) {
    float sum = 0;
#pragma unroll
    for (const auto& of_part : parts) sum += of_part[i / kExperts][i % kExperts];
    StoreLogit(pass, operands, first_token + i / kExperts, first_expert + i % kExperts, sum);
  }
  AwaitPreviousKernel();
}

// For many tokens: a block has kSide of them, 64 to a warpgroup, and kSide experts.
template <int kSide>
struct TileRouter {
  static constexpr int kThreads = 2 * kSide;
  static constexpr int kStages = 6;
  static constexpr int kAhead = kStages - 2;
  struct alignas(1024) Stage {
    std::byte tokens[kSide][kStepBytes];
    std::byte experts[kSide][kStepBytes];
  };

  // Where the reduction has got to.
  struct Position {
    // Gives whether that ended a part.
    __device__ bool Advance(int steps, int terms) {
      if ((step += kParts) < steps) return false;
      if (++term == terms) term = 0, ++part;
      step = part;
      return term == 0;
    }

    int part = 0;
    int term = 0;
    int step = 0;
  };

  __device__ static void Copy(const Pass& pass, const std::byte* input, Position at, Stage& stage) {
    const RouterShape& shape = pass.router_shape;
    const std::int64_t row_bytes = 2 * shape.stride;
    const int column = at.step * kStepBytes + threadIdx.x % 8 * 16;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = threadIdx.x / 8 + i * kThreads / 8;
      const int token = blockIdx.y * kSide + row;
      const int expert = blockIdx.x * kSide + row;
      const int offset = SwizzledOffset(row, threadIdx.x % 8);
      CopyAsyncIf<16>(token < pass.tokens, SharedAddress(stage.tokens) + offset,
                      input + token * row_bytes + column);
      CopyAsyncIf<16>(expert < pass.spec.num_experts, SharedAddress(stage.experts) + offset,
                      pass.router + shape.OffsetOf(at.term, expert, column));
    }
  }
};

template <typename Element, int kSide>
__global__ void __launch_bounds__(TileRouter<kSide>::kThreads, 1)
    TileRouterKernel(const __grid_constant__ Pass pass, Operands operands) {
  using Router = TileRouter<kSide>;
  extern __shared__ __align__(1024) std::byte shared_memory[];
  auto* stages = reinterpret_cast<Router::Stage*>(shared_memory);
  ReleaseNextKernel();
  const int steps = 2 * pass.router_shape.stride / kStepBytes;
  const int terms = pass.router_shape.terms;
  const int warp = Uniform(threadIdx.x / kWarpSize);
  typename Router::Position copied, summed;
  int turns_copied = 0;
  const auto copy_next = [&] {
    if (turns_copied < steps * terms) {
      Router::Copy(pass, operands.input, copied, stages[turns_copied++ % Router::kStages]);
      copied.Advance(steps, terms);
    }
    CommitAsyncCopies();
  };
  for (int i = 0; i < Router::kAhead; ++i) copy_next();

  Accumulator total = {};
  for (int turn = 0; turn < steps * terms;) {
    Accumulator part[1];
    Clear(part);
    do {
      AwaitAsyncCopies<Router::kAhead - 1>();
      FenceAsyncProxy();
      __syncthreads();
      const auto& stage = stages[turn++ % Router::kStages];
      StartProducts<Element, kSide>(part, stage.tokens[warp / 4 * kBlockRows], stage.experts, true);
      copy_next();
      AwaitProducts<1>();
    } while (!summed.Advance(steps, terms));
    AwaitProducts<0>();
    PinAccumulator(part[0]);
#pragma unroll
    for (int i = 0; i < kSide / 2; ++i)
      total.at[i / 4][i / 2 % 2][i % 2] += part[0].at[i / 4][i / 2 % 2][i % 2];
  }

  AwaitPreviousKernel();
#pragma unroll
  for (int i = 0; i < kSide / 2; ++i) {
    const int j = i / 4, half = i / 2 % 2, c = i % 2;
    StoreLogit(pass, operands,
               blockIdx.y * kSide + 16 * warp + 8 * half + threadIdx.x % kWarpSize / 4,
               blockIdx.x * kSide + 8 * j + threadIdx.x % 4 * 2 + c, total.at[j][half][c]);
  }
}

template <typename Element>
void LaunchFor(const Pass& pass, const Operands& operands, Chain& chain) {
  const auto grid = [&](int experts, int tokens) {
    return dim3(CeilDiv(pass.spec.num_experts, experts), CeilDiv(pass.tokens, tokens));
  };
  const auto waves = [&](dim3 blocks) {
    return static_cast<float>(blocks.x * blocks.y) / chain.sm_count;
  };
  const auto by_tiles = [&]<int kSide>() {
    using Router = TileRouter<kSide>;
    constexpr int kBytes = Router::kStages * sizeof(typename Router::Stage);
    AllowSharedMemory<TileRouterKernel<Element, kSide>, kBytes>(chain);
    Launch(TileRouterKernel<Element, kSide>, {grid(kSide, kSide), Router::kThreads, kBytes}, chain,
           pass, operands);
  };
  // Each SM can read only so fast, so the best tile is the smallest that takes few waves.
  if (waves(grid(8, 8)) <= 1) {
    Launch(WarpRouterKernel<Element, 1>, {grid(8, 8), kParts * kWarpSize}, chain, pass, operands);
  } else if (waves(grid(16, 32)) <= 2) {
    Launch(WarpRouterKernel<Element, 4>, {grid(16, 32), kParts * kWarpSize}, chain, pass, operands);
  } else if (waves(grid(64, 64)) <= 2) {
    by_tiles.template operator()<64>();
  } else {
    by_tiles.template operator()<128>();
  }
}

}  // namespace

void LaunchRouter(const Pass& pass, const Matrix& input, const float* inverse_rms, Chain& chain) {
  const auto launch =
      pass.spec.compute_type == DType::kF16 ? LaunchFor<__half> : LaunchFor<__nv_bfloat16>;
  launch(pass, {input.data, inverse_rms}, chain);
}

}  // namespace expertd::gpu
