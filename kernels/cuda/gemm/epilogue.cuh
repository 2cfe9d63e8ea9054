// The one epilogue, from a work tile's sums to its outputs. In order, and in place: the tokens'
// scales, the routing weights if they go on the input, the weights' scale and bias, the activation,
// FP8 quantisation if the down GEMM reads that, and the store.
#pragma once

#include <type_traits>

#include "kernels/cuda/gemm/activate.cuh"
#include "kernels/cuda/gemm/sum_layouts.cuh"
#include "kernels/cuda/gemm/work_tile.cuh"
#include "kernels/cuda/rows/fp8_quantizer.cuh"

namespace expertd::gpu {

// What the epilogue needs beside its GEMM and its work tile.
struct EpilogueArgs {
  const Activation& activation;
  const float* weight_of_row;  // Null unless routing weights multiply this GEMM's input.
  const int* token_of_row;
};

// One consumer thread's part, in one of sum_layouts.cuh. Sums past the tile's rows may be anything,
// and are never stored. With kStoresFp8, an up GEMM's outputs are quantised.
//
// Four indices name a sum. `token_pair` and `token`, which is 0 or 1, choose one of the thread's
// tokens. `row_pair` and `half` choose one of its weight rows.
template <typename Layout, typename Input, bool kStoresFp8>
class Epilogue {
  static constexpr bool kHasTokenScales = std::is_same_v<Input, __half>;
  using Output = std::conditional_t<kHasTokenScales, float, __nv_bfloat16>;
  static constexpr int kRowPairs = Layout::kRuns * Layout::kRunPairs;
  static constexpr int kPanelRuns = Layout::kRuns / Layout::kPanels;
  // The outputs of one row pair.
  static constexpr int kGatedOutputs = 1;
  static constexpr int kPlainOutputs = 2;

 public:
  EXPERTD_INLINE Epilogue(const GemmArgs& gemm, const WorkTile& work, const EpilogueArgs& args,
                          const Layout& layout, Layout::Sums& sums)
      : gemm_(gemm), work_(work), args_(args), layout_(layout), sums_(sums) {}

  // Whether the work tile has the thread's panel number `p`. The last of a matrix can lack one.
  EXPERTD_INLINE bool HasPanel(int p = 0) const { return layout_.first_panel() + p < work_.panels; }

  // Before the main loop, which then hides the latency.
  EXPERTD_INLINE void Prefetch() {
    if constexpr (kHasTokenScales) LoadTokenScales();
    if constexpr (Layout::kRuns == 1) {
      if (!gemm_.shape.has_affine || !HasPanel()) return;
      ForEachOfRun([&](int row_pair, int half) {
        if constexpr (Layout::kRegistersTight) {
          PrefetchToL2(AffineOf(row_pair, half));
        } else {
          affine_[row_pair][half] = *AffineOf(row_pair, half);
        }
      });
    }
  }

  // With kStoresFp8, a consumer that shares its maxima must call it even if it has no panel.
  EXPERTD_INLINE void Run() {
    const bool has_outputs = Layout::kPanels > 1 || HasPanel();
    if (has_outputs) {
      if constexpr (kHasTokenScales) ApplyTokenScales();
      if (args_.weight_of_row != nullptr) ApplyRoutingWeights();
      if (gemm_.shape.has_affine) ApplyAffine();
      if (gemm_.activated) ApplyActivation();
    }
    if constexpr (kStoresFp8) {
      if (!gemm_.activated) {
        if (has_outputs) Store<Output, kPlainOutputs>();
      } else if (gemm_.shape.gated) {
        QuantizeAndStore<kGatedOutputs>();
      } else {
        QuantizeAndStore<kPlainOutputs>();
      }
    } else if (has_outputs) {
      if (gemm_.shape.gated) {
        Store<Output, kGatedOutputs>();
      } else {
        Store<Output, kPlainOutputs>();
      }
    }
  }

 private:
  EXPERTD_INLINE float& Sum(int token_pair, int row_pair, int half, int token) const {
    return Layout::Sum(sums_, token_pair, row_pair, half, token);
  }

  EXPERTD_INLINE int TokenOf(int token_pair, int token) const {
    return layout_.first_token() + Layout::TokenOffset(token_pair, token);
  }

  // Calls `visit(token_pair)`.
  template <typename Visitor>
  EXPERTD_INLINE void ForEachTokenPair(const Visitor& visit) const {
#pragma unroll
    for (int token_pair = 0; token_pair < Layout::kTokenPairs; ++token_pair) {
      if (!layout_.InUse(token_pair)) break;
      visit(token_pair);
    }
  }

  // Calls `visit(row_pair, half)` for kHalves halves of kPairs row pairs from `first` on.
  template <int kPairs, int kHalves = 2, typename Visitor>
  EXPERTD_INLINE static void ForEachWeightRow(int first, const Visitor& visit) {
#pragma unroll
    for (int row_pair = 0; row_pair < kPairs; ++row_pair) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) visit(first + row_pair, half);
    }
  }

  template <typename Visitor>
  EXPERTD_INLINE static void ForEachOfRun(const Visitor& visit) {
    ForEachWeightRow<Layout::kRunPairs>(0, visit);
  }

  template <int kHalves, typename Visitor>
  EXPERTD_INLINE static void ForEachOfPanel(int p, const Visitor& visit) {
    constexpr int kPairs = kRowPairs / Layout::kPanels;
    ForEachWeightRow<kPairs, kHalves>(p * kPairs, visit);
  }

  // Multiplies each token's sums by `factor_of(token_pair, token)`.
  template <typename Factors>
  EXPERTD_INLINE void MultiplyTokens(const Factors& factor_of) {
    ForEachTokenPair([&](int token_pair) {
#pragma unroll
      for (int token = 0; token < 2; ++token) {
        const float factor = factor_of(token_pair, token);
        ForEachWeightRow<kRowPairs>(
            0, [&](int row_pair, int half) { Sum(token_pair, row_pair, half, token) *= factor; });
      }
    });
  }

  // Lane l holds the scales of tokens l, l + 32 and so on.
  EXPERTD_INLINE void LoadTokenScales() {
    if (layout_.rows() == 0) return;
#pragma unroll
    for (int i = 0; i < kTokenScalesPerLane; ++i) {
      const int own = i * kWarpSize + threadIdx.x % kWarpSize;
      const int row = work_.first_row + min(own, layout_.rows() - 1);
      token_scales_[i] = gemm_.input.row_scales[gemm_.gathers() ? args_.token_of_row[row] : row];
    }
  }

  EXPERTD_INLINE void ApplyTokenScales() {
    static_assert(Layout::kTokenPairs == Layout::kFragments, "a warp must have all the tokens");
    MultiplyTokens([&](int token_pair, int token) {
      const float held = token_scales_[Layout::TokenOffset(token_pair, token) / kWarpSize];
      return __shfl_sync(kAllLanes, held, TokenOf(token_pair, token));
    });
  }

  EXPERTD_INLINE void ApplyRoutingWeights() {
    const float* weights = args_.weight_of_row + work_.first_row;
    MultiplyTokens([&](int token_pair, int token) {
      return weights[min(TokenOf(token_pair, token), layout_.rows() - 1)];
    });
  }

  EXPERTD_INLINE const Affine* AffineOf(int row_pair, int half) const {
    return reinterpret_cast<const Affine*>(work_.matrix) + work_.first_panel * kPanelRows +
           layout_.PackedRowOf(row_pair, half);
  }

  EXPERTD_INLINE void ApplyAffine() {
#pragma unroll
    for (int run = 0; run < Layout::kRuns; ++run) {
      if (run == kPanelRuns && !HasPanel(1)) break;
      const int first = run * Layout::kRunPairs;
      if constexpr (Layout::kRegistersTight) {
        ForEachOfRun([&](int row_pair, int half) {
          affine_[row_pair][half] = *AffineOf(first + row_pair, half);
        });
      }
      ForEachTokenPair([&](int token_pair) {
        ForEachOfRun([&](int row_pair, int half) {
#pragma unroll
          for (int token = 0; token < 2; ++token) {
            float& sum = Sum(token_pair, first + row_pair, half, token);
            sum = fmaf(sum, affine_[row_pair][half].scale, affine_[row_pair][half].bias);
          }
        });
      });
    }
  }

  EXPERTD_INLINE void ApplyActivation() {
#pragma unroll
    for (int first = 0; first < Layout::kFragments; first += Layout::kFragmentsPerBranch) {
      if (!layout_.InUse(first)) break;
      ActivateFragments<Layout::kFragmentsPerBranch>(args_.activation, first, sums_);
    }
  }

  // From here on a row pair has kHalves outputs: one if it was a gate and an up, and otherwise two.

  template <int kHalves>
  EXPERTD_INLINE int FirstOutput(int p = 0) const {
    return ((work_.first_panel + p) * kPanelRowPairs + layout_.first_row_pair()) * kHalves;
  }

  // Whether the outputs of the thread's panel `p` lie within the output's padded rows.
  template <int kHalves>
  EXPERTD_INLINE bool HasRoom(int p) const {
    const int panel = work_.first_panel + layout_.first_panel() + p;
    return panel * kPanelRowPairs * kHalves < StrideOf(gemm_.output.width);
  }

  template <typename Stored, int kHalves>
  EXPERTD_INLINE void Store() const {
    constexpr int kRunBytes = Layout::kRunStride * kHalves * sizeof(Stored);
    const std::uint32_t row_bytes = StrideOf(gemm_.output.width) * sizeof(Stored);
    std::byte* first = gemm_.output.data +
                       std::int64_t{work_.first_row + layout_.first_token()} * row_bytes +
                       FirstOutput<kHalves>() * sizeof(Stored);
    const int rows_left = layout_.rows() - layout_.first_token();
    const bool second_panel = Layout::kPanels > 1 && HasRoom<kHalves>(1);
    ForEachTokenPair([&](int token_pair) {
#pragma unroll
      for (int token = 0; token < 2; ++token) {
        const int row = Layout::TokenOffset(token_pair, token);
#pragma unroll
        for (int run = 0; run < Layout::kRuns; ++run) {
          Packet<float, Layout::kRunPairs * kHalves> values;
          ForEachWeightRow<Layout::kRunPairs, kHalves>(0, [&](int row_pair, int half) {
            values.at[row_pair * kHalves + half] =
                Sum(token_pair, run * Layout::kRunPairs + row_pair, half, token);
          });
          StoreIf(row < rows_left && (run < kPanelRuns || second_panel),
                  first + std::uint64_t{row_bytes} * row + run * kRunBytes, BitsAs<Stored>(values));
        }
      }
    });
  }

  // Shares each token's largest magnitude in each panel, rounded to BF16 as its values will be. A
  // panel that is lacking holds zeros.
  template <int kHalves>
  EXPERTD_INLINE void ShareMaxima() {
#pragma unroll
    for (int p = 0; p < Layout::kPanels; ++p) {
      const bool can_lack = p == Layout::kPanels - 1;
      if (can_lack && !HasPanel(p)) {
        ForEachTokenPair([&](int token_pair) {
          ForEachOfPanel<kHalves>(p, [&](int row_pair, int half) {
            Sum(token_pair, row_pair, half, 0) = Sum(token_pair, row_pair, half, 1) = 0;
          });
        });
      }
      ForEachTokenPair([&](int token_pair) {
        float most[2] = {};
        ForEachOfPanel<kHalves>(p, [&](int row_pair, int half) {
#pragma unroll
          for (int token = 0; token < 2; ++token) {
            most[token] = fmaxf(most[token], fabsf(Sum(token_pair, row_pair, half, token)));
          }
        });
        layout_.ShareMax(token_pair, p, __floats2bfloat162_rn(most[0], most[1]));
      });
    }
    layout_.SyncMaxima();
  }

  template <int kHalves>
  EXPERTD_INLINE void QuantizeAndStore() {
    constexpr int kGroupPanels = kFp8Group / (kPanelRowPairs * kHalves);
    ShareMaxima<kHalves>();
    if (Layout::kPanels == 1 && !HasRoom<kHalves>(0)) return;
    const int groups = StrideOf(gemm_.output.width) / kFp8Group;
#pragma unroll
    for (int p = 0; p < Layout::kPanels; ++p) {
      const int output = FirstOutput<kHalves>(p);
      const bool starts_group = output % kFp8Group == 0 && (p == 0 || HasRoom<kHalves>(p));
      float* scales = gemm_.output.group_scales +
                      (work_.first_row + layout_.first_token()) * groups + output / kFp8Group;
      ForEachTokenPair([&](int token_pair) {
        const __nv_bfloat162 most = layout_.template GroupMax<kGroupPanels>(token_pair, p);
        const Fp8Quantizer quantizers[2] = {Fp8Quantizer(__low2float(most)),
                                            Fp8Quantizer(__high2float(most))};
        ForEachOfPanel<kHalves>(p, [&](int row_pair, int half) {
          const float2 values = __bfloat1622float2(__floats2bfloat162_rn(
              Sum(token_pair, row_pair, half, 0), Sum(token_pair, row_pair, half, 1)));
          Sum(token_pair, row_pair, half, 0) = quantizers[0].Rescale(values.x);
          Sum(token_pair, row_pair, half, 1) = quantizers[1].Rescale(values.y);
        });
#pragma unroll
        for (int token = 0; token < 2; ++token) {
          if (starts_group && TokenOf(token_pair, token) < layout_.rows()) {
            scales[Layout::TokenOffset(token_pair, token) * groups] = quantizers[token].scale();
          }
        }
      });
    }
    Store<__nv_fp8_e4m3, kHalves>();
  }

  static constexpr int kTokenScalesPerLane =
      CeilDiv(Layout::kFragments * kFragmentWidth, kWarpSize);

  const GemmArgs& gemm_;
  const WorkTile& work_;
  EpilogueArgs args_;
  Layout layout_;
  Layout::Sums& sums_;
  Affine affine_[Layout::kRunPairs][2] = {};
  float token_scales_[kTokenScalesPerLane] = {};
};

}  // namespace expertd::gpu
