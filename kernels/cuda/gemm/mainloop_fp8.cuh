// The main loops for E4M3 weights and activations. The tensor cores sum FP8 products in fewer bits
// than FP32 has, so each k-tile starts from zero, and is then scaled and added to FP32 sums.
#pragma once

#include "kernels/cuda/arch/sm90/wgmma.cuh"
#include "kernels/cuda/gemm/consumer.cuh"

namespace expertd::gpu {

// Adds one k-tile's sum to the FP32 sum. Both main loops use it, and so give the same bits.
EXPERTD_INLINE void Promote(float partial, float weight_scale, float token_scale, float& sum) {
  sum = fmaf(partial, weight_scale * token_scale, sum);
}

// The consumer for wide tiles, with tokens as the MMA's rows. The other way round, a thread would
// need 32 tokens' scales in every k-tile, and reading them would take a third of shared memory's
// bandwidth. Here it needs two, and the bits are the same.
template <TileShape kTile>
class WideFp8Consumer {
  using Layout = TokensAsRows;
  static_assert(kTile.panels == Layout::kPanels && kTile.tokens == kTile.consumers * kMmaRows,
                "each consumer takes both panels, and 64 tokens");

 public:
  struct Shared {};

  EXPERTD_INLINE explicit WideFp8Consumer(Shared& /*shared*/)
      : first_token_(ConsumerIndex() * kMmaRows) {}

  template <typename Reader>
  EXPERTD_INLINE void Run(Reader& ring, const GemmArgs& gemm, const WorkTile& work,
                          const EpilogueArgs& args) const {
    if (first_token_ >= Uniform(work.rows)) return ring.Skip(gemm.shape.k_tiles);
    Layout::Sums sums;
    const Layout layout(first_token_, work.rows);
    Accumulate(ring, gemm.shape.k_tiles, layout.first_token(), sums);
    Epilogue<Layout, __nv_fp8_e4m3, /*kStoresFp8=*/true>(gemm, work, args, layout, sums).Run();
  }

 private:
  template <typename Reader>
  EXPERTD_INLINE void Accumulate(Reader& ring, int k_tiles, int token, Layout::Sums& sums) const {
    asm volatile("" : "+r"(token));  // Or the compiler would recompute it in every k-tile.
    Accumulator partial[1];
    Clear(partial);
    Clear(sums);
    __builtin_assume(k_tiles > 0);
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      const auto& stage = ring.Acquire();
      const auto& scales = ring.scales();
      const float token_scales[2] = {scales.tokens[token],
                                     scales.tokens[token + Layout::TokenOffset(0, 1)]};
      const TileScales weight_scales[2] = {scales.weights[0], scales.weights[1]};
#pragma unroll
      for (int p = 0; p < Layout::kPanels; ++p) {
        WgmmaKTile<__nv_fp8_e4m3, kPanelRows>(partial, stage.tokens[first_token_],
                                              stage.subtiles[kSubtilesPerPanel * p], false);
        WgmmaWait<0>();
        if (p == Layout::kPanels - 1) ring.ReleaseLatest();
        FenceAccumulator(partial[0]);
#pragma unroll
        for (int i = 0; i < Layout::kFragments; ++i) {
          ForEachInFragment([&](int half, int c) {
            Promote(Layout::MmaResult(partial[0], i, half, c), weight_scales[p].of_half[half],
                    token_scales[c], sums[p].at[i][half][c]);
          });
        }
      }
    }
  }

  int first_token_;
};

struct Fp8MainLoop {
  using Input = __nv_fp8_e4m3;
  static constexpr int kSubtileBytes = kSwizzledSubtileBytes;
  static constexpr bool kThreadsReadStage = true;  // For the scales.
  template <typename Weights, TileShape kTile>
  using ConsumerFor = std::conditional_t<kTile.token_granule == kMmaRows, WideFp8Consumer<kTile>,
                                         Consumer<Weights, kTile>>;

  template <int kWidth, int kSubtiles, typename Reader>
  EXPERTD_INLINE static void Accumulate(Reader& ring, int k_tiles, int first_subtile,
                                        Accumulator (&sums)[kSubtiles]) {
    constexpr int kFragments = kWidth / kFragmentWidth;
    using TwoScales = Packet<float, 2>;
    Accumulator partial[kSubtiles];
    Clear(partial);
    Clear(sums);
    __builtin_assume(k_tiles > 0);
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      const auto& stage = ring.Acquire();
      WgmmaKTile<Input, kWidth>(partial, stage.subtiles[first_subtile], stage.tokens, false);
      const TileScales weight_scales = ring.scales().weights[first_subtile / kSubtilesPerPanel];
      TwoScales token_scales[kFragments];
#pragma unroll
      for (int j = 0; j < kFragments; ++j) {
        token_scales[j] = *reinterpret_cast<const TwoScales*>(
            &ring.scales().tokens[j * kFragmentWidth + AccumulatorColumn()]);
      }
      WgmmaWait<0>();
      ring.ReleaseLatest();
      for (Accumulator& d : partial) FenceAccumulator(d);
#pragma unroll
      for (int j = 0; j < kFragments; ++j) {
#pragma unroll
        for (int i = 0; i < kSubtiles; ++i) {
          ForEachInFragment([&](int half, int c) {
            Promote(partial[i].at[j][half][c], weight_scales.of_half[half], token_scales[j].at[c],
                    sums[i].at[j][half][c]);
          });
        }
      }
    }
  }
};

}  // namespace expertd::gpu
