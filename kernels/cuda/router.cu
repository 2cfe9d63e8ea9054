// The router's logits.
//
// The reduction is split into eight runs of steps, whose sums are then added in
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
  const float* row_scales;
  const float* inverse_rms;
};

template <typename Element>
__device__ float FactorOf(const Pass& pass, const Operands& operands, int token) {
  const bool normed = operands.inverse_rms != nullptr && token < pass.tokens;
  float factor = normed ? operands.inverse_rms[token] : 1;
  if constexpr (std::is_same_v<Element, __half>) {
    factor *= operands.row_scales[min(token, pass.tokens - 1)];
  }
  return pass.spec.router.logit_scale * factor;
}

__device__ float BiasOf(const Pass& pass, int expert) {
  return pass.router_bias != nullptr && expert < pass.spec.num_experts ? pass.router_bias[expert]
                                                                       : 0;
}

// Never positive zero: see Plan::few_logits.
__device__ float Logit(float sum, float factor, float bias) {
  const float logit = fmaf(sum, factor, bias);
  return logit == 0 ? -0.0F : logit;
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
  constexpr int kInFlight = 4;
  __shared__ float parts[kParts][8 * kRuns][kExperts];
  ReleaseNextKernel();
  const RouterShape& shape = pass.router_shape;
  const int row_bytes = 2 * shape.stride;
  const int steps = row_bytes / kStepBytes;
  const int part = Uniform(threadIdx.x / kWarpSize);
  const int run = CeilDiv(steps, kParts);
  const int end = min((part + 1) * run, steps);
  const int group = threadIdx.x % kWarpSize / 4;
  const int first_token = blockIdx.y * 8 * kRuns;
  const int first_expert = blockIdx.x * kExperts;
  if (threadIdx.x == 0 && blockIdx.y == 0) {
    PrefetchBulkToL2(pass.router + first_expert * row_bytes, kExperts * row_bytes);
  }
  const int expert = first_expert + threadIdx.x % kExperts;
  const float bias = BiasOf(pass, expert);

  float sums[kRuns][4] = {};
  for (int term = 0; term < shape.terms; ++term) {
    for (int first = part * run; first < end; first += kInFlight) {
      Fragment w[kInFlight][kExperts / 8];
      Fragment x[kInFlight][kRuns];
#pragma unroll
      for (int s = 0; s < kInFlight; ++s) {
        const int step = first + s;
        if (step >= end) break;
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
        if (first + s >= end) break;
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
    const int j = i % kRuns, sum = i / kRuns;
    parts[part][8 * j + threadIdx.x % 4 * 2 + sum % 2][sum / 2 * 8 + group] = sums[j][sum];
  }
  __syncthreads();

  if (operands.inverse_rms != nullptr) AwaitPreviousKernel();
  for (int i = threadIdx.x; i < 8 * kRuns * kExperts; i += blockDim.x) {
    float sum = 0;
#pragma unroll
    for (const auto& of_part : parts) sum += of_part[i / kExperts][i % kExperts];
    const int token = first_token + i / kExperts;
    if (token >= pass.tokens) break;
    pass.logits[token * shape.rows + expert] =
        Logit(sum, FactorOf<Element>(pass, operands, token), bias);
  }
  AwaitPreviousKernel();
}

// For many tokens: a block has kSide of them, 64 to a warpgroup, and kSide experts.
template <int kSide>
struct TileRouter {
  static constexpr int kThreads = 2 * kSide;
  static constexpr int kStages = 768 / kSide;
  static constexpr int kAhead = kStages - 2;
  struct alignas(1024) Stage {
    std::byte tokens[kSide][kStepBytes];
    std::byte experts[kSide][kStepBytes];
  };

  // Where the reduction has got to.
  struct Position {
    // Gives whether that ended a part.
    __device__ bool Advance(int steps, int terms) {
      const int run = CeilDiv(steps, kParts);
      if (++step < min(first + run, steps)) return false;
      if (++term == terms) term = 0, first += run;
      step = first;
      return term == 0;
    }

    int first = 0;  // The part's first step.
    int term = 0;
    int step = 0;
  };

  // One thread's part in filling the stages. Rows past the end repeat the last.
  class Copier {
   public:
    __device__ Copier(const Pass& pass, const std::byte* input) : shape_(pass.router_shape) {
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        const int row = threadIdx.x / 8 + i * kSide / kTurns;
        const std::int64_t token = min(blockIdx.y * kSide + row, pass.tokens - 1);
        const int expert = min(blockIdx.x * kSide + row, shape_.rows - 1);
        tokens_[i] = input + token * 2 * shape_.stride + threadIdx.x % 8 * 16;
        experts_[i] = pass.router + shape_.OffsetOf(0, expert, threadIdx.x % 8 * 16);
      }
    }

    __device__ void Copy(Position at, Stage& stage) const {
      const unsigned token_offset = at.step * kStepBytes;
      const unsigned expert_offset = shape_.OffsetOf(at.term, 0, 0) + 8 * token_offset;
      const int first = SwizzledOffset(threadIdx.x / 8, threadIdx.x % 8);
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        CopyAsyncIf<16>(true, SharedAddress(stage.tokens[i * kSide / kTurns]) + first,
                        tokens_[i] + token_offset);
        CopyAsyncIf<16>(true, SharedAddress(stage.experts[i * kSide / kTurns]) + first,
                        experts_[i] + expert_offset);
      }
    }

   private:
    static constexpr int kTurns = 8 * kSide / kThreads;

    const RouterShape& shape_;
    const std::byte* tokens_[kTurns];
    const std::byte* experts_[kTurns];
  };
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
  const typename Router::Copier copier(pass, operands.input);
  unsigned turns_copied = 0;
  const auto copy_next = [&] {
    if (turns_copied < steps * terms) {
      copier.Copy(copied, stages[turns_copied++ % Router::kStages]);
      copied.Advance(steps, terms);
    }
    CommitAsyncCopies();
  };
  for (int i = 0; i < Router::kAhead; ++i) copy_next();

  Accumulator total = {};
  for (unsigned turn = 0; turn < steps * terms;) {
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
  const int token = blockIdx.y * kSide + 16 * warp + threadIdx.x % kWarpSize / 4;
  const float factors[2] = {FactorOf<Element>(pass, operands, token),
                            FactorOf<Element>(pass, operands, token + 8)};
  const int rows = pass.router_shape.rows;
#pragma unroll
  for (int i = 0; i < kSide / 4; ++i) {
    const int j = i / 2, half = i % 2;
    const int expert = blockIdx.x * kSide + 8 * j + threadIdx.x % 4 * 2;
    const float2 two = {Logit(total.at[j][half][0], factors[half], BiasOf(pass, expert)),
                        Logit(total.at[j][half][1], factors[half], BiasOf(pass, expert + 1))};
    if (token + 8 * half < pass.tokens && expert < rows) {
      *reinterpret_cast<float2*>(&pass.logits[(token + 8 * half) * rows + expert]) = two;
    }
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
  } else if (waves(grid(64, 64)) <= 1) {
    by_tiles.template operator()<64>();
  } else {
    by_tiles.template operator()<128>();
  }
}

}  // namespace

void LaunchRouter(const Pass& pass, const Matrix& input, const float* inverse_rms, Chain& chain) {
  const auto launch =
      pass.spec.compute_type == DType::kF16 ? LaunchFor<__half> : LaunchFor<__nv_bfloat16>;
  launch(pass, {input.data, input.row_scales, inverse_rms}, chain);
}

}  // namespace expertd::gpu
