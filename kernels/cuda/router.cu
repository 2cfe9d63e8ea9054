// The router's logits.
//
// Warp w of a block sums steps w, w + 8, ... of the reduction, and the eight partial sums are then
// added in order. That split is the same for every tile, so a logit's bits do not depend on T.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/stages.h"

namespace expertd::gpu {
namespace {

constexpr int kStep = 64;  // Terms of the reduction.
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;

// A lane's quarter of one step of one row. Operands are read straight from global memory: both take
// the step's terms in the same shuffled order, which a dot product does not mind.
struct Fragment {
  __device__ void Load(const void* matrix, int row, int stride, int step) {
    const uint4* first = static_cast<const uint4*>(matrix) + std::int64_t{row} * (stride / 8) +
                         step * (kStep / 8) + threadIdx.x % 4;
    const uint4 a = first[0];
    const uint4 b = first[4];
    pairs[0] = {a.x, a.y};
    pairs[1] = {a.z, a.w};
    pairs[2] = {b.x, b.y};
    pairs[3] = {b.z, b.w};
  }

  uint2 pairs[4];
};

// A block takes 16 * kTokenTiles tokens and 8 * kExpertTiles experts.
template <typename Element, int kTokenTiles, int kExpertTiles>
__global__ void __launch_bounds__(kThreads)
    RouterKernel(const __grid_constant__ Pass pass, const std::byte* input,
                 const float* inverse_rms) {
  constexpr int kExperts = 8 * kExpertTiles;
  static_assert(RouterShape::kRowMultiple % kExperts == 0);
  constexpr int kStepsInFlight = kExpertTiles == 1 ? 4 : 1;
  // Padded against bank conflicts.
  __shared__ __align__(8) float partial[kWarps][16][kExperts + 8];

  ReleaseNextKernel();
  const RouterShape& shape = pass.router_shape;
  const int warp = threadIdx.x / kWarpSize;
  const int group = threadIdx.x % kWarpSize / 4;
  const int first_token = blockIdx.y * 16 * kTokenTiles;
  const int first_expert = blockIdx.x * kExperts;
  const int own_expert = first_expert + threadIdx.x % kExperts;
  static_assert(kThreads % kExperts == 0, "a thread finishes logits of one expert");
  const float bias = pass.router_bias != nullptr && own_expert < pass.spec.num_experts
                         ? pass.router_bias[own_expert]
                         : 0;

  float sums[kTokenTiles][kExpertTiles][4] = {};
  for (int term = 0; term < shape.terms; ++term) {
    const int first_row = term * shape.rows + first_expert + group;
#pragma unroll kStepsInFlight
    for (int step = warp; step < shape.stride / kStep; step += kWarps) {
      Fragment x[kTokenTiles][2];
#pragma unroll
      for (int i = 0; i < 2 * kTokenTiles; ++i) {
        const int token = min(first_token + 8 * i + group, pass.tokens - 1);
        x[i / 2][i % 2].Load(input, token, shape.stride, step);
      }
#pragma unroll
      for (int n = 0; n < kExpertTiles; ++n) {
        Fragment w;
        w.Load(pass.router, first_row + 8 * n, shape.stride, step);
#pragma unroll
        for (int i = 0; i < 4 * kTokenTiles; ++i) {
          const uint2 top = x[i / 4][0].pairs[i % 4];
          const uint2 bottom = x[i / 4][1].pairs[i % 4];
          WarpProduct<Element>(sums[i / 4][n], {top.x, bottom.x, top.y, bottom.y}, w.pairs[i % 4]);
        }
      }
    }
  }

  AwaitPreviousKernel();
#pragma unroll
  for (int m = 0; m < kTokenTiles; ++m) {
    if (m > 0) __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * kExpertTiles; ++i) {
      const float* pair = &sums[m][i / 2][i % 2 * 2];
      float* target = &partial[warp][group + i % 2 * 8][i / 2 * 8 + threadIdx.x % 4 * 2];
      *reinterpret_cast<float2*>(target) = {pair[0], pair[1]};
    }
    __syncthreads();
    for (int i = threadIdx.x; i < 16 * kExperts; i += kThreads) {
      const int token = first_token + 16 * m + i / kExperts;
      if (token >= pass.tokens) break;
      float logit = 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w) logit += partial[w][i / kExperts][i % kExperts];
      const float factor = pass.spec.router.logit_scale * (inverse_rms ? inverse_rms[token] : 1);
      pass.logits[token * shape.rows + own_expert] = fmaf(logit, factor, bias);
    }
  }
}

template <int kTokenTiles, int kExpertTiles>
void LaunchTile(const Pass& pass, const Matrix& input, const float* inverse_rms, Chain& chain) {
  const auto kernel = pass.spec.compute_type == DType::kF16
                          ? RouterKernel<__half, kTokenTiles, kExpertTiles>
                          : RouterKernel<__nv_bfloat16, kTokenTiles, kExpertTiles>;
  const dim3 grid(CeilDiv(pass.spec.num_experts, 8 * kExpertTiles),
                  CeilDiv(pass.tokens, 16 * kTokenTiles));
  Launch(kernel, {grid, kThreads}, chain, pass, input.data, inverse_rms);
}

}  // namespace

void LaunchRouter(const Pass& pass, const Matrix& input, const float* inverse_rms, Chain& chain) {
  // Small tiles spread a few tokens' work over many SMs; large ones read less from L2.
  constexpr int kMostLogitsForSmallTiles = 1 << 16;
  const bool few = pass.tokens * pass.spec.num_experts <= kMostLogitsForSmallTiles;
  (few ? LaunchTile<1, 1> : LaunchTile<2, 8>)(pass, input, inverse_rms, chain);
}

}  // namespace expertd::gpu
