// One warpgroup's work on a wide FP8 item, with 64 tokens as the product's rows. The other way
// round, a thread would need 32 tokens' scales in every step, and reading them takes a third of
// shared memory's bandwidth. Here it has two tokens, and the bits are the same.
#pragma once

#include "kernels/cuda/activate.cuh"
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/work_items.cuh"

namespace expertd::gpu {

template <Tile kTile>
class Fp8WideMultiplier {
  static_assert(kTile.pairs == 2 && kTile.tokens == kTile.groups * kBlockRows);

  // sums[pair].at[j][half][t] is token t of the thread's two. In PackedRow's terms, its place is
  // 16 * (j / 4) + 4 * (lane % 4) + j % 4.
  using Sums = Accumulator[2];
  static constexpr int kPlaces = 16;

 public:
  struct Shared {};

  EXPERTD_INLINE explicit Fp8WideMultiplier(Shared& /*shared*/)
      : first_token_(Uniform(threadIdx.x / kWarpgroupSize - 1) * kBlockRows) {}

  template <typename Reader>
  EXPERTD_INLINE void Run(Reader& ring, const ProductWork& work, const Item& item,
                          const Activation& activation, const float* weight_of_row,
                          const int* /*token_of_row*/) const {
    if (first_token_ >= Uniform(item.rows)) return ring.Skip(work.shape.steps);
    Sums sums;
    Accumulate(ring, work.shape.steps, sums);
    if (weight_of_row != nullptr) ApplyRowWeights(weight_of_row, item, sums);
    if (work.shape.has_affine) ApplyAffine(work, item, sums);
    if (!work.activated) return Store<__nv_bfloat16, 2>(work, item, sums);
#pragma unroll
    for (int run = 0; run < kPlaces; run += 4) ActivateRun<4>(activation, run, sums);
    work.shape.gated ? QuantizeAndStore<1>(work, item, sums)
                     : QuantizeAndStore<2>(work, item, sums);
  }

 private:
  EXPERTD_INLINE int token(int t) const {
    return first_token_ + threadIdx.x % kWarpgroupSize / kWarpSize * 16 +
           threadIdx.x % kWarpSize / 4 + 8 * t;
  }

  // Calls `visit(j, half, t)`.
  template <int kHalves = 2, typename Visitor>
  EXPERTD_INLINE static void ForEachOfPair(const Visitor& visit) {
#pragma unroll
    for (int i = 0; i < kPlaces * kHalves * 2; ++i) visit(i / 2 / kHalves, i / 2 % kHalves, i % 2);
  }

  template <typename Reader>
  EXPERTD_INLINE void Accumulate(Reader& ring, int steps, Sums& sums) const {
    Accumulator part[1];
    Clear(part);
    Clear(sums);
    __builtin_assume(steps > 0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const auto& stage = ring.Take();
      const auto& scales = ring.scales();
      const float tokens[2] = {scales.tokens[token(0)], scales.tokens[token(1)]};
      const StepScales weights[2] = {scales.weights[0], scales.weights[1]};
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        StartProducts<__nv_fp8_e4m3, kPairRows>(part, stage.tokens[first_token_],
                                                stage.weights[2 * pair], false);
        AwaitProducts<0>();
        if (pair == 1) ring.FreeLatest();
        PinAccumulator(part[0]);
        ForEachOfPair([&](int j, int half, int t) {
          float& sum = sums[pair].at[j][half][t];
          sum = fmaf(part[0].at[j % 2 * 8 + j / 4 * 2 + half][t][j / 2 % 2],
                     weights[pair].of_half[half] * tokens[t], sum);
        });
      }
    }
  }

  EXPERTD_INLINE void ApplyRowWeights(const float* weight_of_row, const Item& item,
                                      Sums& sums) const {
    const auto weight = [&](int t) {
      return weight_of_row[item.first_row + min(token(t), item.rows - 1)];
    };
    const float weights[2] = {weight(0), weight(1)};
#pragma unroll
    for (Accumulator& pair : sums) {
      ForEachOfPair([&](int j, int half, int t) { pair.at[j][half][t] *= weights[t]; });
    }
  }

  EXPERTD_INLINE static void ApplyAffine(const ProductWork& work, const Item& item, Sums& sums) {
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const Affine* rows = reinterpret_cast<const Affine*>(item.matrix) +
                           (item.first_pair + min(pair, item.pairs - 1)) * kPairRows +
                           threadIdx.x % 4 * 2;
      ForEachOfPair([&](int j, int half, int t) {
        const Affine affine = rows[PackedRow(true, half, j / 4 * 16 + j % 4)];
        float& sum = sums[pair].at[j][half][t];
        sum = fmaf(sum, affine.scale, affine.bias);
      });
    }
  }

  // A place has kHalves outputs. A scale covers 128: both pairs with a gate, and one without.
  template <int kHalves>
  EXPERTD_INLINE void QuantizeAndStore(const ProductWork& work, const Item& item,
                                       Sums& sums) const {
    const bool second_pair = item.pairs == 2;
    __nv_bfloat162 rounded[2][kPlaces][kHalves];
    __nv_bfloat162 most[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kPlaces * kHalves; ++i) {
      const int pair = i % 2, j = i / 2 / kHalves, half = i / 2 % kHalves;
      const float* tokens = sums[pair].at[j][half];
      auto& two = rounded[pair][j][half] =
          pair == 0 || second_pair ? __floats2bfloat162_rn(tokens[0], tokens[1]) : __nv_bfloat162{};
      most[pair] = __hmax2(most[pair], __habs2(two));
    }
    if (kHalves == 1) most[0] = most[1] = __hmax2(most[0], most[1]);
    const int groups = StrideOf(work.output.width) / kFp8Group;
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      for (const int distance : {1, 2}) {
        most[pair] = __hmax2(most[pair], __shfl_xor_sync(kAllLanes, most[pair], distance));
      }
      const Fp8Scale scale[2] = {Fp8Scale(__low2float(most[pair])),
                                 Fp8Scale(__high2float(most[pair]))};
      ForEachOfPair<kHalves>([&](int j, int half, int t) {
        const float2 two = __bfloat1622float2(rounded[pair][j][half]);
        sums[pair].at[j][half][t] = (t == 0 ? two.x : two.y) * scale[t].inverse;
      });
      const int group = (item.first_pair + pair) * kHalves / 2;
#pragma unroll
      for (int t = 0; t < 2; ++t) {
        if (threadIdx.x % 4 > 0 || pair >= kHalves || group >= groups || token(t) >= item.rows)
          continue;
        work.output.scales[(item.first_row + token(t)) * groups + group] = scale[t].value;
      }
    }
    Store<__nv_fp8_e4m3, kHalves>(work, item, sums);
  }

  template <typename Stored, int kHalves>
  EXPERTD_INLINE void Store(const ProductWork& work, const Item& item, const Sums& sums) const {
    constexpr int kCount = 4 * kHalves;
    const int stride = StrideOf(work.output.width);
    const int first_output = item.first_pair * kBlockRows * kHalves;
#pragma unroll
    for (int t = 0; t < 2; ++t) {
      if (token(t) >= item.rows) break;
      Stored* first = reinterpret_cast<Stored*>(work.output.data) +
                      std::int64_t{item.first_row + token(t)} * stride + first_output;
#pragma unroll
      for (int run = 0; run < 8; ++run) {
        if (run == 4 && first_output + kBlockRows * kHalves >= stride) break;
        Packet<float, kCount> values;
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          values.at[i] = sums[run / 4].at[run % 4 * 4 + i / kHalves][i % kHalves][t];
        reinterpret_cast<Packet<Stored, kCount>*>(first)[4 * run + threadIdx.x % 4] =
            values.template As<Stored>();
      }
    }
  }

  int first_token_;
};

}  // namespace expertd::gpu
