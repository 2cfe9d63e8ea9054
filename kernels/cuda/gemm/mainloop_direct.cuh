// The main loop for 16-bit weights that wgmma reads straight from shared memory.
#pragma once

#include "kernels/cuda/arch/sm90/wgmma.cuh"
#include "kernels/cuda/gemm/consumer.cuh"

namespace expertd::gpu {

template <typename Element>
struct DirectMainLoop {
  using Input = Element;
  static constexpr int kSubtileBytes = kSwizzledSubtileBytes;
  static constexpr bool kThreadsReadStage = false;
  template <typename Weights, TileShape kTile>
  using ConsumerFor = Consumer<Weights, kTile>;

  // One k-tile's MMAs stay in flight while the next is awaited.
  template <int kWidth, int kSubtiles, typename Reader>
  EXPERTD_INLINE static void Accumulate(Reader& ring, int k_tiles, int first_subtile,
                                        Accumulator (&sums)[kSubtiles]) {
    __builtin_assume(k_tiles > 0);
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      const auto& stage = ring.Acquire();
      WgmmaKTile<Input, kWidth>(sums, stage.subtiles[first_subtile], stage.tokens, k_tile > 0);
      WgmmaWait<1>();
      if (k_tile > 0) ring.ReleasePrevious();
    }
    WgmmaWait<0>();
    ring.ReleaseLatest();
  }
};

}  // namespace expertd::gpu
