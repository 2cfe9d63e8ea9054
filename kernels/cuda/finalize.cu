// The weighted sum of each token's expert outputs, in FP32 and in the order of its slots. A thread
// has runs of one token, and lane k of every warp holds route k. A masked route is never read.
#include <algorithm>

#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/row_map.cuh"

namespace expertd::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kMostNormThreads = 512;  // With a norm, one block has the whole row.
constexpr int kInFlight = 8;

template <typename Element>
class TokenSum {
 public:
  using Run = Packet<Element, kRun>;

  __device__ TokenSum(const Pass& pass, const Sum& sum, int token)
      : pass_(pass), sum_(sum), token_(token), routes_(sum.routed ? pass.kind.top_k : 1) {
    const int lane = threadIdx.x % kWarpSize;
    if (lane >= routes_) return;
    const int slot = token * routes_ + lane;
    row_ = sum.routed ? pass.plan.row_of_slot[slot] : token;
    if (sum.routed && !pass.spec.weight_on_input) weight_ = pass.plan.weights[slot];
  }

  // Folds each route's inverse RMS into its weight.
  __device__ void Normalize() {
    __shared__ float squares[kMostNormThreads / kWarpSize][kMaxTopK];
    const int lane = threadIdx.x % kWarpSize;
    for (int first = 0; first < routes_; first += kInFlight) {
      float own[kInFlight] = {};
      ForEachColumn([&](int column) {
        ForEachRoute<true>(first, column, [&](int i, const FloatRun& y) {
          for (const float value : y.at) own[i] = fmaf(value, value, own[i]);
        });
      });
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        own[i] = WarpSum(own[i]);
        if (lane == 0) squares[threadIdx.x / kWarpSize][first + i] = own[i];
      }
    }
    __syncthreads();
    if (lane >= routes_) return;
    float total = 0;
    for (int warp = 0; warp < blockDim.x / kWarpSize; ++warp) total += squares[warp][lane];
    weight_ *= rsqrtf(total / static_cast<float>(width()) + pass_.spec.output_norm.epsilon);
  }

  template <bool kNorm>
  __device__ void Write(const MappedRow& output) const {
    ForEachColumn([&](int column) {
      const bool shared = sum_.shared.data != nullptr && column < width();
      const Run shared_run = shared ? *RunAt(sum_.shared, token_, column) : Run{};
      FloatRun total = {};
      const auto add = [&](float weight, const FloatRun& y) {
#pragma unroll
        for (int c = 0; c < kRun; ++c) total.at[c] = fmaf(weight, y.at[c], total.at[c]);
      };
      for (int first = 0; first < routes_; first += kInFlight) {
        float weights[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) weights[i] = __shfl_sync(kAllLanes, weight_, first + i);
        ForEachRoute<kNorm>(first, column, [&](int i, const FloatRun& y) { add(weights[i], y); });
      }
      if (kNorm && !pass_.spec.gain_before_output_norm) ApplyGain(total, column);
      if (shared) add(sum_.gates ? sum_.gates[token_] : 1, shared_run.template As<float>());
      StoreRun(total, output.part.data, output.part.dtype, output.first + column, width() - column);
    });
  }

 private:
  __device__ int width() const { return sum_.rows.width; }

  __device__ static const Run* RunAt(const Matrix& matrix, std::int64_t row, int column) {
    return reinterpret_cast<const Run*>(matrix.data) +
           (row * StrideOf(matrix.width) + column) / kRun;
  }

  __device__ void ApplyGain(FloatRun& run, int column) const {
    if (pass_.output_gain == nullptr) return;
    MultiplyRun(run, LoadPacket(pass_.output_gain + column, width() - column));
  }

  // The whole warp calls `visit`, so a column can lie past the end.
  template <typename Visitor>
  __device__ void ForEachColumn(const Visitor& visit) const {
    const int span = blockDim.x * kRun;
    for (int first = blockIdx.y * span; first < width(); first += gridDim.y * span) {
      visit(first + threadIdx.x * kRun);
    }
  }

  // Calls `visit(i, run)` for those of the routes first + i that are not masked.
  template <bool kNorm, typename Visitor>
  __device__ void ForEachRoute(int first, int column, const Visitor& visit) const {
    bool live[kInFlight];
    uint4 runs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int row = __shfl_sync(kAllLanes, row_, first + i);
      const auto* run = reinterpret_cast<const uint4*>(RunAt(sum_.rows, row, column));
      live[i] = row >= 0 && column < width();
      runs[i] = !live[i] ? uint4{} : kNorm ? *run : __ldcs(run);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (!live[i]) continue;
      FloatRun y = reinterpret_cast<const Run&>(runs[i]).template As<float>();
      if (kNorm && pass_.spec.gain_before_output_norm) ApplyGain(y, column);
      visit(i, y);
    }
  }

  const Pass& pass_;
  const Sum& sum_;
  int token_;
  int routes_;
  int row_ = -1;
  float weight_ = 1;
};

// By one block, once no product runs.
__device__ void ClearPlan(const Pass& pass) {
  const auto clear = [](auto* first, int count, int stride = 1) {
    for (int i = threadIdx.x; i < count; i += blockDim.x) first[i * stride] = 0;
  };
  const Plan& plan = pass.plan;
  clear(plan.routed_progress, pass.tokens * pass.kind.top_k / pass.tile_tokens + pass.held.count);
  clear(plan.shared_progress, CeilDiv(pass.tokens, kFewTokens));
  clear(plan.next_tickets, kMostProductLaunches, kCounterStride);
  if (pass.regime == Regime::kFew) {
    clear(plan.few_logits, pass.tokens * pass.router_shape.rows);
  } else {
    clear(plan.slots_of_expert, pass.held.count, kCounterStride);
  }
}

template <typename Element, bool kNorm>
__global__ void __launch_bounds__(kNorm ? kMostNormThreads : kThreads)
    FinalizeKernel(const __grid_constant__ Pass pass, const __grid_constant__ Sum sum,
                   const __grid_constant__ RowMap outputs) {
  if (blockIdx.x == TokensOf(outputs)) {  // A block beyond the tokens.
    AwaitPreviousKernel();
    if (blockIdx.y == 0) ClearPlan(pass);
    return;
  }
  const MappedRow output(outputs);
  TokenSum<Element> token(pass, sum, output.token);
  if (!sum.ends_batch) ReleaseNextKernel();
  AwaitPreviousKernel();
  if constexpr (kNorm) token.Normalize();
  token.template Write<kNorm>(output);
}

template <typename Element>
auto KernelFor(bool norm) {
  return norm ? FinalizeKernel<Element, true> : FinalizeKernel<Element, false>;
}

}  // namespace

void LaunchFinalize(const Pass& pass, const Sum& sum, const RowMap& outputs, Chain& chain) {
  const bool norm = sum.routed && pass.spec.output_norm.enabled;
  const int runs = CeilDiv(sum.rows.width, kRun);
  const bool clears = sum.ends_batch && outputs.end_token == pass.tokens;
  const LaunchShape shape = {
      dim3(TokensOf(outputs) + (clears ? 1 : 0), norm ? 1 : CeilDiv(runs, kThreads)),
      norm ? std::min(RoundUp(runs, kWarpSize), kMostNormThreads) : kThreads};
  Launch(pass.spec.compute_type == DType::kF16 ? KernelFor<__half>(norm)
                                               : KernelFor<__nv_bfloat16>(norm),
         shape, chain, pass, sum, outputs);
}

}  // namespace expertd::gpu
