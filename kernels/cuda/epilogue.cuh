// From an item's sums to its outputs: the row's weight, the scale and bias, the activation, FP8
// quantisation if the next product wants it, and the store. Each works on the sums in place.
#pragma once

#include "kernels/cuda/activate.cuh"
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/wgmma.cuh"
#include "kernels/cuda/work_items.cuh"

namespace expertd::gpu {

// Each warp's largest magnitudes, for two tokens at a time, by the pair that the warp works on.
template <Tile kTile>
struct WarpMaxima {
  Packet<__nv_bfloat162, 4 * kTile.groups / kTile.pairs> at[kTile.tokens / 2][kTile.pairs];
};

// One multiplier thread's part. Sums past the item's rows are never stored, and may be anything.
template <typename Element, Tile kTile>
class Epilogue {
 public:
  static constexpr int kBlocks = 2 * kTile.pairs / kTile.groups;
  using Sums = Accumulator[kBlocks];

  EXPERTD_INLINE Epilogue(const ProductWork& work, const Item& item, int first_block, Sums& sums)
      : work_(work),
        item_(item),
        rows_(Uniform(item.rows)),
        first_block_(first_block),
        sums_(sums) {}

  // Before the main loop. Wide tiles have no registers to spare.
  EXPERTD_INLINE void Prefetch() {
    if (!work_.shape.has_affine || !has_outputs()) return;
    if constexpr (kWide) {
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) PrefetchToL2(AffineOf(i / 2, i % 2));
    } else {
      LoadAffine();
    }
  }

  // Before the main loop, for F16 inputs. Lane l takes the scales of rows l, l + 32 and so on.
  EXPERTD_INLINE void LoadRowScales(const int* token_of_row) {
    if (rows_ == 0) return;
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      const int row = item_.first_row + min(i * kWarpSize + threadIdx.x % kWarpSize, rows_ - 1);
      row_scales_[i] =
          work_.input.row_scales[work_.routed && work_.activated ? token_of_row[row] : row];
    }
  }

  EXPERTD_INLINE int rows() const { return rows_; }

  // An item at the end of a matrix can lack its second pair.
  EXPERTD_INLINE bool has_outputs() const { return first_block_ < 2 * item_.pairs; }

  EXPERTD_INLINE void Finish(const Activation& activation, const float* weight_of_row) {
    if constexpr (std::is_same_v<Element, __half>) ApplyRowScales();
    if (weight_of_row != nullptr) ApplyRowWeights(weight_of_row + item_.first_row);
    if (work_.shape.has_affine) ApplyAffine();
    if (work_.activated) ApplyActivation(activation);
  }

  EXPERTD_INLINE void Store() const {
    using Stored = std::conditional_t<std::is_same_v<Element, __half>, float, Element>;
    work_.shape.gated ? StoreAs<Stored, 1>() : StoreAs<Stored, 2>();
  }

  // Every multiplier must call it, outputs or not. Successive calls must alternate `maxima`.
  EXPERTD_INLINE void QuantizeAndStore(WarpMaxima<kTile>& maxima) {
    if (!has_outputs()) ForEachSum([](float& sum, int, int) { sum = 0; });
    work_.shape.gated ? QuantizeAndStore<1>(maxima) : QuantizeAndStore<2>(maxima);
  }

 private:
  static constexpr bool kWide = kTile.tokens > 64;
  static constexpr int kRowsPerLane = CeilDiv(kTile.tokens, kWarpSize);

  EXPERTD_INLINE static int own_row() { return threadIdx.x % 4 * 2; }

  // Work stops only after a run of this many times 8 tokens, since a branch keeps the compiler from
  // overlapping what lies on its two sides.
  static constexpr int kRun = kWide ? 4 : 1;

  // Calls `visit(j)` for each 8 tokens.
  template <typename Visitor>
  EXPERTD_INLINE void ForEachEight(const Visitor& visit) const {
#pragma unroll
    for (int j = 0; j < kTile.tokens / 8; ++j) {
      if (j % kRun == 0 && 8 * j >= rows_) break;
      visit(j);
    }
  }

  // Calls `visit(sum, block, half)`.
  template <typename Visitor>
  EXPERTD_INLINE void ForEachSum(const Visitor& visit) {
    ForEachEight([&](int j) {
#pragma unroll
      for (int i = 0; i < 4 * kBlocks; ++i)
        visit(sums_[i / 4].at[j][i / 2 % 2][i % 2], i / 4, i / 2 % 2);
    });
  }

  template <typename Factors>
  EXPERTD_INLINE void MultiplyRows(const Factors& factor_of) {
    ForEachEight([&](int j) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const float factor = factor_of(j, c);
#pragma unroll
        for (int i = 0; i < 2 * kBlocks; ++i) sums_[i / 2].at[j][i % 2][c] *= factor;
      }
    });
  }

  EXPERTD_INLINE void ApplyRowScales() {
    MultiplyRows([&](int j, int c) {
      return __shfl_sync(kAllLanes, row_scales_[8 * j / kWarpSize], 8 * j + own_row() + c);
    });
  }

  EXPERTD_INLINE void ApplyRowWeights(const float* weights) {
    MultiplyRows([&](int j, int c) { return weights[min(8 * j + own_row() + c, rows_ - 1)]; });
  }

  EXPERTD_INLINE const Affine* AffineOf(int block, int half) const {
    const int thread = threadIdx.x % kWarpgroupSize;
    return reinterpret_cast<const Affine*>(item_.matrix) +
           (2 * item_.first_pair + first_block_ + block) * kBlockRows + thread / kWarpSize * 16 +
           8 * half + thread % kWarpSize / 4;
  }

  EXPERTD_INLINE void LoadAffine() {
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) affine_[i / 2][i % 2] = *AffineOf(i / 2, i % 2);
  }

  EXPERTD_INLINE void ApplyAffine() {
    if constexpr (kWide) LoadAffine();
    ForEachSum([&](float& sum, int block, int half) {
      sum = fmaf(sum, affine_[block][half].scale, affine_[block][half].bias);
    });
  }

  EXPERTD_INLINE void ApplyActivation(const Activation& activation) {
#pragma unroll
    for (int run = 0; run < kTile.tokens / 8; run += kRun) {
      if (8 * run >= rows_) break;
      ActivateRun<kRun>(activation, run, sums_);
    }
  }

  // A block gives a thread kPerBlock neighbouring outputs.
  template <int kPerBlock>
  EXPERTD_INLINE int first_output() const {
    const int place = threadIdx.x % kWarpgroupSize / 4 * 2 + first_block_ % 2;
    return ((item_.first_pair + first_block_ / 2) * kBlockRows + place) * kPerBlock;
  }

  template <typename Stored, int kPerBlock>
  EXPERTD_INLINE void StoreAs() const {
    constexpr int kCount = kPerBlock * kBlocks;
    using Outputs = Packet<Stored, kCount>;
    const std::uint32_t row_bytes = StrideOf(work_.output.width) * sizeof(Stored);
    std::byte* first = work_.output.data + std::int64_t{item_.first_row + own_row()} * row_bytes +
                       first_output<kPerBlock>() * sizeof(Stored);
    const int rows_left = rows_ - own_row();
    ForEachEight([&](int j) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        Packet<float, kCount> values;
#pragma unroll
        for (int i = 0; i < kCount; ++i)
          values.at[i] = sums_[i / kPerBlock].at[j][i % kPerBlock][c];
        const Outputs outputs = values.template As<Stored>();
        StoreIf(8 * j + c < rows_left, first + std::uint64_t{row_bytes} * (8 * j + c), outputs);
      }
    });
  }

  // A scale covers 128 outputs: both pairs with a gate, and one without.
  template <int kPerBlock>
  EXPERTD_INLINE void QuantizeAndStore(WarpMaxima<kTile>& maxima) {
    static_assert(kTile.pairs == 2 && std::is_same_v<Element, __nv_bfloat16>);
    constexpr int kWarpsPerPair = 4 * kTile.groups / kTile.pairs;
    constexpr int kCount = kPerBlock * kBlocks;
    const int pair = first_block_ / 2;
    const int warp = (threadIdx.x / kWarpSize - 4) % kWarpsPerPair;
    const auto rounded = [&](int j, int i) {
      const float* tokens = sums_[i / kPerBlock].at[j][i % kPerBlock];
      return __floats2bfloat162_rn(tokens[0], tokens[1]);
    };
    ForEachEight([&](int j) {
      __nv_bfloat162 most = __habs2(rounded(j, 0));
#pragma unroll
      for (int i = 1; i < kCount; ++i) most = __hmax2(most, __habs2(rounded(j, i)));
#pragma unroll
      for (int distance = 4; distance < kWarpSize; distance *= 2) {
        most = __hmax2(most, __shfl_xor_sync(kAllLanes, most, distance));
      }
      if (threadIdx.x % kWarpSize < 4) maxima.at[4 * j + threadIdx.x % 4][pair].at[warp] = most;
    });
    SyncSome<kTile.groups * kWarpgroupSize>();
    const int output = first_output<kPerBlock>();
    const int groups = StrideOf(work_.output.width) / kFp8Group;
    if (output >= groups * kFp8Group) return;

    float* scales =
        work_.output.scales + (item_.first_row + own_row()) * groups + output / kFp8Group;
    ForEachEight([&](int j) {
      __nv_bfloat162 most = {};
#pragma unroll
      for (int p = 0; p < 2 / kPerBlock; ++p) {
        const auto warps = maxima.at[4 * j + threadIdx.x % 4][kPerBlock == 1 ? p : pair];
        for (const __nv_bfloat162 value : warps.at) most = __hmax2(most, value);
      }
      const Fp8Scale scale[2] = {Fp8Scale(__low2float(most)), Fp8Scale(__high2float(most))};
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float2 values = __bfloat1622float2(rounded(j, i));
        sums_[i / kPerBlock].at[j][i % kPerBlock][0] = values.x * scale[0].inverse;
        sums_[i / kPerBlock].at[j][i % kPerBlock][1] = values.y * scale[1].inverse;
      }
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        if (output % kFp8Group == 0 && 8 * j + own_row() + c < rows_) {
          scales[(8 * j + c) * groups] = scale[c].value;
        }
      }
    });
    StoreAs<__nv_fp8_e4m3, kPerBlock>();
  }

  const ProductWork& work_;
  const Item& item_;
  int rows_;
  int first_block_;
  Sums& sums_;
  Affine affine_[kBlocks][2] = {};
  float row_scales_[kRowsPerLane] = {};
};

}  // namespace expertd::gpu
