// The weighted sum of each token's expert outputs, in FP32 and in the order of its slots. A thread
// has runs of one token, and lane k of every warp holds route k. A masked route is never read.
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/row_map.cuh"

namespace expertd::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kMostNormThreads = 512;  // With a norm, one block has the whole row.

// A thread has kRuns runs of the row, and reads kInFlight routes at a time.
template <typename Element, bool kNorm, int kRuns>
class TokenSum {
  static constexpr int kLoads = kRun * sizeof(Element) / sizeof(uint4);
  static constexpr int kInFlight = (kRuns == 1 ? 8 : 2) / kLoads;
  using Run = Packet<uint4, kLoads>;

 public:
  // Reads only what is older than the kernel before.
  __device__ TokenSum(const Pass& pass, const Sum& sum, int token)
      : pass_(pass), sum_(sum), token_(token), routes_(sum.routed ? pass.kind.top_k : 1) {
    const int lane = threadIdx.x % kWarpSize;
    if (lane >= routes_) return;
    const int slot = token * routes_ + lane;
    row_ = sum.routed ? pass.plan.row_of_slot[slot] : token;
    if (sum.routed && !pass.spec.weight_on_input) weight_ = pass.plan.weights[slot];
  }

  __device__ void Write(const MappedRow& output) {
    const bool has_shared = sum_.shared.data != nullptr;
    const auto shared_run = [&](int r) { return Read(sum_.shared, has_shared ? token_ : -1, r); };
    const Run first_shared = kNorm ? Run{} : shared_run(0);
    const float gate = sum_.gates ? sum_.gates[token_] : 1;
    FloatRun totals[kRuns] = {};
#pragma unroll 1
    for (int first = 0; first < routes_; first += kInFlight) {
      Run runs[kInFlight][kRuns];
#pragma unroll
      for (int i = 0; i < kInFlight * kRuns; ++i) {
        runs[i / kRuns][i % kRuns] =
            Read(sum_.rows, __shfl_sync(kAllLanes, row_, first + i / kRuns), i % kRuns);
      }
      if constexpr (kNorm) Normalize(runs, first);
#pragma unroll
      for (int i = 0; i < kInFlight * kRuns; ++i) {
        const float weight = __shfl_sync(kAllLanes, row_ < 0 ? 0 : weight_, first + i / kRuns);
        Add(weight, runs[i / kRuns][i % kRuns], totals[i % kRuns]);
      }
    }
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      // Before the norm or after it, the gain is common to all the terms.
      if constexpr (kNorm) MultiplyRun(totals[r], Gain(r, true));
      if (has_shared) Add(gate, kNorm ? shared_run(r) : first_shared, totals[r]);
      StoreRun(totals[r], output.part.data, output.part.dtype, output.first + column(r), left(r));
    }
  }

 private:
  __device__ static int column(int r) {
    return ((blockIdx.y + r) * blockDim.x + threadIdx.x) * kRun;
  }
  __device__ int left(int r) const { return sum_.rows.width - column(r); }

  // Zeros for a negative row, and past the end.
  __device__ Run Read(const Matrix& matrix, std::int64_t row, int r) const {
    const auto* runs = reinterpret_cast<const Run*>(matrix.data);
    Run run = {};
    if (row < 0 || left(r) <= 0) return run;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      run.at[i] = __ldcs(&runs[(row * StrideOf(sum_.rows.width) + column(r)) / kRun].at[i]);
    }
    return run;
  }

  __device__ static FloatRun Widen(const Run& run) {
    return reinterpret_cast<const Packet<Element, kRun>&>(run).template As<float>();
  }

  __device__ static void Add(float weight, const Run& run, FloatRun& total) {
    const FloatRun y = Widen(run);
#pragma unroll
    for (int c = 0; c < kRun; ++c) total.at[c] = fmaf(weight, y.at[c], total.at[c]);
  }

  // Device buffers are padded with zeros, so the last run can be read whole.
  __device__ FloatRun Gain(int r, bool applies) const {
    if (!applies || pass_.output_gain == nullptr || left(r) <= 0) return {1, 1, 1, 1, 1, 1, 1, 1};
    return *reinterpret_cast<const FloatRun*>(pass_.output_gain + column(r));
  }

  // Folds the inverse RMS of the routes from `first` on into their weights.
  __device__ void Normalize(const Run (&runs)[kInFlight][kRuns], int first) {
    __shared__ float squares[kMaxTopK][kMostNormThreads / kWarpSize + 1];
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      float own = 0;
#pragma unroll
      for (int r = 0; r < kRuns; ++r) {
        Run run = runs[i][r];
        if constexpr (std::is_same_v<Element, __nv_bfloat16>) {
          // Magnitudes, or the compiler would keep these values for the sum, in twice the
          // registers.
          constexpr unsigned kNoSigns = 0x7FFF7FFF;
          uint4& bits = run.at[0];
          bits = {bits.x & kNoSigns, bits.y & kNoSigns, bits.z & kNoSigns, bits.w & kNoSigns};
        }
        FloatRun y = Widen(run);
        MultiplyRun(y, Gain(r, pass_.spec.gain_before_output_norm));
        for (const float value : y.at) own = fmaf(value, value, own);
      }
      own = WarpSum(own);
      if (lane == 0) squares[first + i][threadIdx.x / kWarpSize] = own;
    }
    __syncthreads();
    if (lane < first || lane >= first + kInFlight) return;
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kMostNormThreads / kWarpSize; ++warp) {
      total += warp < blockDim.x / kWarpSize ? squares[lane][warp] : 0;
    }
    weight_ *= rsqrtf(__fdividef(total, sum_.rows.width) + pass_.spec.output_norm.epsilon);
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
#pragma unroll 1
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

template <typename Element, bool kNorm, int kRuns>
__global__ void __launch_bounds__(kNorm ? kMostNormThreads : kThreads, !kNorm       ? 8
                                                                       : kRuns == 1 ? 2
                                                                                    : 1)
    FinalizeKernel(const __grid_constant__ Pass pass, const __grid_constant__ Sum sum,
                   const __grid_constant__ RowMap outputs) {
  if (blockIdx.x == TokensOf(outputs)) {  // A block beyond the tokens.
    AwaitPreviousKernel();
    if (blockIdx.y == 0) ClearPlan(pass);
    return;
  }
  const MappedRow output(outputs);
  TokenSum<Element, kNorm, kRuns> token(pass, sum, output.token);
  if (!sum.ends_batch) ReleaseNextKernel();
  AwaitPreviousKernel();
  token.Write(output);
}

template <typename Element>
void LaunchFor(const Pass& pass, const Sum& sum, const RowMap& outputs, Chain& chain) {
  constexpr int kMostRuns = kMaxHiddenSize / kRun / kMostNormThreads;
  const int runs = CeilDiv(sum.rows.width, kRun);
  const int rows = TokensOf(outputs) + (sum.ends_batch && outputs.end_token == pass.tokens ? 1 : 0);
  const auto launch = [&](auto kernel, int columns, int threads) {
    Launch(kernel, {dim3(rows, columns), RoundUp(threads, kWarpSize)}, chain, pass, sum, outputs);
  };
  if (!sum.routed || !pass.spec.output_norm.enabled) {
    launch(FinalizeKernel<Element, false, 1>, CeilDiv(runs, kThreads), kThreads);
  } else if (runs <= kMostNormThreads) {
    launch(FinalizeKernel<Element, true, 1>, 1, runs);
  } else {
    launch(FinalizeKernel<Element, true, kMostRuns>, 1, CeilDiv(runs, kMostRuns));
  }
}

}  // namespace

void LaunchFinalize(const Pass& pass, const Sum& sum, const RowMap& outputs, Chain& chain) {
  const auto launch = sum.rows.dtype == DType::kF32 ? LaunchFor<float> : LaunchFor<__nv_bfloat16>;
  launch(pass, sum, outputs, chain);
}

}  // namespace expertd::gpu
