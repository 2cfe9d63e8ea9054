// A consumer warpgroup's work on a work tile: the format's main loop, and then the epilogue.
#pragma once

#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/stage_ring.cuh"

namespace expertd::gpu {

// With weights as the MMA's rows. A format that squeezes its tiles names the main loop
// `Unsqueezed`, for the matrices that it left as they were.
template <typename Weights, TileShape kTile>
class Consumer {
  static constexpr bool kStoresFp8 = kHasFp8Input<Weights> && StoresFp8(kTile);
  using Layout = WeightsAsRows<kTile>;

 public:
  struct Shared {
    std::conditional_t<kStoresFp8, typename Layout::Maxima, char> maxima[2];
  };

  EXPERTD_INLINE explicit Consumer(Shared& shared)
      : shared_(shared), first_subtile_(ConsumerIndex() * Layout::kSubtiles) {}

  template <typename Reader>
  EXPERTD_INLINE void Run(Reader& ring, const GemmArgs& gemm, const WorkTile& work,
                          const EpilogueArgs& args) {
    const int rows = Uniform(work.rows);
    const int k_tiles = gemm.shape.k_tiles;
    typename Layout::Sums sums;
    Epilogue<Layout, typename Weights::Input, kStoresFp8> epilogue(
        gemm, work, args, Layout(first_subtile_, rows, NextMaxima(gemm)), sums);
    if (!kStoresFp8 && !epilogue.HasPanel()) return ring.Skip(k_tiles);
    epilogue.Prefetch();
    if constexpr (requires { typename Weights::Unsqueezed; }) {
      const bool squeezed = Uniform(work.tile_bytes) < kSubtilesPerPanel * Weights::kSubtileBytes;
      if (squeezed) {
        Accumulate<Weights>(ring, rows, k_tiles, sums);
      } else {
        Accumulate<typename Weights::Unsqueezed>(ring, rows, k_tiles, sums);
      }
    } else {
      Accumulate<Weights>(ring, rows, k_tiles, sums);
    }
    epilogue.Run();
  }

 private:
  // Two buffers take turns, so that one barrier for each work tile is enough.
  EXPERTD_INLINE Layout::Maxima* NextMaxima(const GemmArgs& gemm) {
    if constexpr (kStoresFp8) {
      turn_ ^= gemm.activated;
      return &shared_.maxima[turn_];
    }
    return nullptr;
  }

  // Runs the main loop at the narrowest MMA width that holds `rows`, found by binary search.
  template <typename MainLoop, int kLeast = kFragmentWidth, int kMost = kTile.tokens,
            typename Reader>
  EXPERTD_INLINE void Accumulate(Reader& ring, int rows, int k_tiles, Layout::Sums& sums) const {
    if constexpr (kLeast < kMost) {
      constexpr int kMiddle = (kLeast + kMost) / 2 / kFragmentWidth * kFragmentWidth;
      if (rows <= kMiddle) {
        Accumulate<MainLoop, kLeast, kMiddle>(ring, rows, k_tiles, sums);
      } else {
        Accumulate<MainLoop, kMiddle + kFragmentWidth, kMost>(ring, rows, k_tiles, sums);
      }
    } else {
      MainLoop::template Accumulate<kMost>(ring, k_tiles, first_subtile_, sums);
      Clear<kMost>(sums);  // Defined only here, the unused sums take no registers in the main loop.
    }
  }

  Shared& shared_;
  int first_subtile_;
  int turn_ = 0;
};

}  // namespace expertd::gpu
