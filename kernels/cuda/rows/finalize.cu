// The weighted sum of each token's expert outputs, in FP32 and in the order of its slots. A thread
// has packets of one token, and lane k of every warp holds route k. A masked route is never read.
#include "kernels/cuda/arch/sm90/dependent_launch.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/packet.cuh"
#include "kernels/cuda/common/warp.cuh"
#include "kernels/cuda/rows/mapped_row.cuh"

namespace expertd::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kMaxNormThreads = 512;  // With a norm, one CTA has the whole row.

// A thread has kPackets packets of the row, and reads kInFlight routes at a time.
template <typename Element, bool kNorm, int kPackets>
class TokenSum {
  static constexpr int kLoads = kPacketSize * sizeof(Element) / sizeof(uint4);
  static constexpr int kInFlight = (kPackets == 1 ? 8 : 2) / kLoads;
  using Bits = Packet<uint4, kLoads>;  // Of one packet.

 public:
  // It reads only the plan, which is complete before the previous kernel releases this one.
  __device__ TokenSum(const BatchParams& params, const Sum& sum, int token)
      : params_(params), sum_(sum), token_(token), routes_(sum.routed ? params.kind.top_k : 1) {
    const int lane = threadIdx.x % kWarpSize;
    if (lane >= routes_) return;
    const int slot = token * routes_ + lane;
    row_ = sum.routed ? params.plan.row_of_slot[slot] : token;
    if (sum.routed && !params.spec.weight_on_input) weight_ = params.plan.weights[slot];
  }

  __device__ void Write(const MappedRow& output) {
    const bool has_shared = sum_.shared.data != nullptr;
    const auto read_shared = [&](int p) { return Read(sum_.shared, has_shared ? token_ : -1, p); };
    const Bits early_shared = kNorm ? Bits{} : read_shared(0);  // A norm has no registers for it.
    const float gate = (sum_.gates ? sum_.gates[token_] : 1) * params_.spec.shared_scale;
    FloatPacket totals[kPackets] = {};
#pragma unroll 1
    for (int first = 0; first < routes_; first += kInFlight) {
      Bits terms[kInFlight][kPackets];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int row = __shfl_sync(kAllLanes, row_, first + i);
#pragma unroll
        for (int p = 0; p < kPackets; ++p) terms[i][p] = Read(sum_.rows, row, p);
      }
      if constexpr (kNorm) Normalize(terms, first);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float weight = __shfl_sync(kAllLanes, row_ < 0 ? 0 : weight_, first + i);
#pragma unroll
        for (int p = 0; p < kPackets; ++p) Add(weight, terms[i][p], totals[p]);
      }
    }
#pragma unroll
    for (int p = 0; p < kPackets; ++p) {
      // Before the norm or after it, the gain is common to all the terms.
      if constexpr (kNorm) MultiplyBy(totals[p], Gain(p, true));
      if (has_shared) Add(gate, kNorm ? read_shared(p) : early_shared, totals[p]);
      StoreFloats(totals[p], output.part.data, output.part.dtype, output.first + column(p),
                  left(p));
    }
  }

 private:
  __device__ static int column(int p) {
    return ((blockIdx.y + p) * blockDim.x + threadIdx.x) * kPacketSize;
  }
  __device__ int left(int p) const { return sum_.rows.width - column(p); }

  // Zeros for a negative row, and past the end.
  __device__ Bits Read(const Matrix& matrix, std::int64_t row, int p) const {
    const auto* packets = reinterpret_cast<const Bits*>(matrix.data);
    const std::int64_t index = (row * StrideOf(sum_.rows.width) + column(p)) / kPacketSize;
    Bits bits;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      bits.at[i] = row < 0 || left(p) <= 0 ? uint4{} : __ldcs(&packets[index].at[i]);
    }
    return bits;
  }

  __device__ static FloatPacket Widen(const Bits& bits) {
    return reinterpret_cast<const Packet<Element, kPacketSize>&>(bits).template As<float>();
  }

  // For squaring. Were BF16 values widened with their signs, the compiler would keep the floats for
  // the weighted sum, in twice the registers.
  __device__ static FloatPacket WidenToSquare(Bits bits) {
    if constexpr (std::is_same_v<Element, __nv_bfloat16>) {
      constexpr unsigned kNoSigns = 0x7FFF7FFF;
      const uint4 words = bits.at[0];
      bits.at[0] = {words.x & kNoSigns, words.y & kNoSigns, words.z & kNoSigns, words.w & kNoSigns};
    }
    return Widen(bits);
  }

  __device__ static void Add(float weight, const Bits& term, FloatPacket& total) {
    const FloatPacket y = Widen(term);
#pragma unroll
    for (int c = 0; c < kPacketSize; ++c) total.at[c] = fmaf(weight, y.at[c], total.at[c]);
  }

  // Device buffers are padded with zeros, so the last packet can be read whole.
  __device__ FloatPacket Gain(int p, bool applies) const {
    if (!applies || params_.output_gain == nullptr || left(p) <= 0) return {1, 1, 1, 1, 1, 1, 1, 1};
    return *reinterpret_cast<const FloatPacket*>(params_.output_gain + column(p));
  }

  // Folds the inverse RMS of the routes from `first` on into their weights.
  __device__ void Normalize(const Bits (&terms)[kInFlight][kPackets], int first) {
    constexpr int kMaxWarps = kMaxNormThreads / kWarpSize;
    __shared__ float squares[kMaxTopK][kMaxWarps + 1];  // Padded against bank conflicts.
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      float own = 0;
#pragma unroll
      for (int p = 0; p < kPackets; ++p) {
        FloatPacket y = WidenToSquare(terms[i][p]);
        MultiplyBy(y, Gain(p, params_.spec.gain_before_output_norm));
        for (const float value : y.at) own = fmaf(value, value, own);
      }
      own = WarpSum(own);
      if (lane == 0) squares[first + i][threadIdx.x / kWarpSize] = own;
    }
    __syncthreads();
    if (lane < first || lane >= first + kInFlight) return;
    float total = 0;
#pragma unroll
    for (int warp = 0; warp < kMaxWarps; ++warp) {
      total += warp < blockDim.x / kWarpSize ? squares[lane][warp] : 0;
    }
    weight_ *= rsqrtf(__fdividef(total, sum_.rows.width) + params_.spec.output_norm.epsilon);
  }

  const BatchParams& params_;
  const Sum& sum_;
  int token_;
  int routes_;
  int row_ = -1;
  float weight_ = 1;
};

// By one CTA, once no GEMM runs.
__device__ void ClearCounters(const BatchParams& params) {
  const auto clear = [](auto* first, int count, int stride = 1) {
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) first[i * stride] = 0;
  };
  const Plan& plan = params.plan;
  const int most_tiles = params.tokens * params.kind.top_k / params.tile_tokens + params.held.count;
  clear(plan.routed_progress, most_tiles);
  clear(plan.shared_progress, CeilDiv(params.tokens, kFewTokens));
  clear(plan.work_counters, kMaxGemmLaunches, kCounterStride);
  if (params.polls_logits()) {
    clear(plan.few_logits, params.tokens * params.router_layout.rows);
  } else {
    clear(plan.slots_of_expert, params.held.count, kCounterStride);
  }
}

// It limits a thread to 64 registers, or to 128 where it has several packets.
constexpr int MinCtasPerSm(bool norm, int packets) {
  if (!norm) return 8;
  return packets == 1 ? 2 : 1;
}

template <typename Element, bool kNorm, int kPackets>
__global__ void __launch_bounds__(kNorm ? kMaxNormThreads : kThreads, MinCtasPerSm(kNorm, kPackets))
    FinalizeKernel(const __grid_constant__ BatchParams params, const __grid_constant__ Sum sum,
                   const __grid_constant__ RowMap outputs) {
  if (blockIdx.x == outputs.tokens()) {  // An extra CTA, beyond the tokens.
    AwaitPreviousKernel();
    if (blockIdx.y == 0) ClearCounters(params);
    return;
  }
  const MappedRow output(outputs);
  TokenSum<Element, kNorm, kPackets> token(params, sum, output.token);
  if (!sum.ends_batch) ReleaseNextKernel();
  AwaitPreviousKernel();
  token.Write(output);
}

template <typename Element>
void LaunchFor(const BatchParams& params, const Sum& sum, const RowMap& outputs,
               LaunchChain& chain) {
  constexpr int kMaxPackets = kMaxHiddenSize / kPacketSize / kMaxNormThreads;
  const int packets = CeilDiv(sum.rows.width, kPacketSize);
  const bool clears = sum.ends_batch && outputs.end_token == params.tokens;
  const auto launch = [&](auto kernel, int ctas_per_row, int threads) {
    const dim3 grid(outputs.tokens() + (clears ? 1 : 0), ctas_per_row);
    Launch(kernel, {grid, RoundUp(threads, kWarpSize)}, chain, params, sum, outputs);
  };
  if (!sum.routed || !params.spec.output_norm.enabled) {
    launch(FinalizeKernel<Element, false, 1>, CeilDiv(packets, kThreads), kThreads);
  } else if (packets <= kMaxNormThreads) {
    launch(FinalizeKernel<Element, true, 1>, 1, packets);
  } else {
    launch(FinalizeKernel<Element, true, kMaxPackets>, 1, CeilDiv(packets, kMaxPackets));
  }
}

}  // namespace

void LaunchFinalize(const BatchParams& params, const Sum& sum, const RowMap& outputs,
                    LaunchChain& chain) {
  const auto launch = sum.rows.dtype == DType::kF32 ? LaunchFor<float> : LaunchFor<__nv_bfloat16>;
  launch(params, sum, outputs, chain);
}

}  // namespace expertd::gpu
