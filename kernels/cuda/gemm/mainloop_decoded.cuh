// The main loops for weights that each thread decodes to BF16 in registers, with BF16 activations.
#pragma once

#include "kernels/cuda/arch/sm80/mma.cuh"
#include "kernels/cuda/arch/sm90/wgmma.cuh"
#include "kernels/cuda/gemm/consumer.cuh"

namespace expertd::gpu {

// `Decoder` holds one thread's part of a subtile. It has:
//   kSubtileBytes             a subtile's room in a stage;
//   Load(subtiles, index)     reads that part from a stage;
//   Decode(k)                 gives the four registers of operand A for the k-tile's MMA number k.
// For lane q of a quad, register r holds half r % 2 of its rows, at the MMA's inputs 2q and 2q + 1,
// or 8 inputs on if r > 1.
template <typename Decoder>
struct DecodedMainLoop {
  using Input = __nv_bfloat16;
  static constexpr int kSubtileBytes = Decoder::kSubtileBytes;
  static constexpr bool kThreadsReadStage = true;
  template <typename Weights, TileShape kTile>
  using ConsumerFor = Consumer<Weights, kTile>;

  // mma.sync and wgmma give the same bits. With few tokens, decoding is all the work, and warps do
  // it faster if they need not wait for each other.
  template <int kWidth, int kSubtiles, typename Reader>
  EXPERTD_INLINE static void Accumulate(Reader& ring, int k_tiles, int first_subtile,
                                        Accumulator (&sums)[kSubtiles]) {
    __builtin_assume(k_tiles > 0);
    if constexpr (kWidth <= kMaxWidthByWarps) {
      ByWarps<kWidth>(ring, k_tiles, first_subtile, sums);
    } else {
      ByWarpgroups<kWidth>(ring, k_tiles, first_subtile, sums);
    }
  }

 private:
  static constexpr int kMaxWidthByWarps = 16;
  // Wider sums leave no registers for one k-tile's MMAs to overlap the next one's decoding.
  static constexpr int kMaxWidthToOverlap = 144;

  // With mma.sync. A k-tile is read while the one before it is decoded.
  template <int kWidth, int kSubtiles, typename Reader>
  EXPERTD_INLINE static void ByWarps(Reader& ring, int k_tiles, int first_subtile,
                                     Accumulator (&sums)[kSubtiles]) {
    constexpr int kFragments = kWidth / kFragmentWidth;
    constexpr int kChunksPerLoad = 4;  // One ldmatrix reads 8 tokens' operands for two MMAs.
    constexpr int kLoads = kChunksPerRow / kChunksPerLoad;
    struct Operands {
      Decoder weights[kSubtiles];
      uint4 tokens[kFragments][kLoads];
    };
    const auto read = [&](Operands& operands) {
      const auto& stage = ring.AcquireForLoads();
      const int lane = threadIdx.x % kWarpSize;
#pragma unroll
      for (int i = 0; i < kSubtiles; ++i) {
        operands.weights[i].Load(stage.subtiles, first_subtile + i);
      }
#pragma unroll
      for (int j = 0; j < kFragments; ++j) {
#pragma unroll
        for (int load = 0; load < kLoads; ++load) {
          const int chunk = load * kChunksPerLoad + lane / kFragmentWidth;
          operands.tokens[j][load] = LoadMatrices(stage.tokens[j * kFragmentWidth] +
                                                  SwizzledOffset(lane % kFragmentWidth, chunk));
        }
      }
      ring.ReleaseLatest();
    };
    const auto multiply = [&](const Operands& operands) EXPERTD_INLINE_LAMBDA {
#pragma unroll
      for (int k = 0; k < kMmasPerKTile; ++k) {
#pragma unroll
        for (int i = 0; i < kSubtiles; ++i) {
          const uint4 a = operands.weights[i].Decode(k);
#pragma unroll
          for (int j = 0; j < kFragments; ++j) {
            const uint4 b = operands.tokens[j][k / 2];
            WarpMma<Input>(reinterpret_cast<float (&)[4]>(sums[i].at[j]), a,
                           k % 2 == 0 ? uint2{b.x, b.y} : uint2{b.z, b.w});
          }
        }
      }
    };
    Clear(sums);
    Operands even;
    Operands odd;
    read(even);
#pragma unroll 1
    for (; k_tiles > 2; k_tiles -= 2) {
      read(odd);
      multiply(even);
      read(even);
      multiply(odd);
    }
    if (k_tiles == 2) {
      read(odd);
      multiply(even);
      even = odd;
    }
    multiply(even);
  }

  // With wgmma, in turns of two MMAs: a turn's operands are decoded while the turn before it runs,
  // and the next k-tile's codes are read before this one's last turn starts. The subtiles
  // alternate, since an MMA that follows one on the same sums must wait for it.
  template <int kWidth, int kSubtiles, typename Reader>
  EXPERTD_INLINE static void ByWarpgroups(Reader& ring, int k_tiles, int first_subtile,
                                          Accumulator (&sums)[kSubtiles]) {
    constexpr int kPerTurn = 2;
    constexpr int kTurns = kMmasPerKTile * kSubtiles / kPerTurn;
    constexpr bool kOverlapKTiles = kWidth <= kMaxWidthToOverlap;
    const auto* stage = &ring.Acquire();
    Decoder codes[kSubtiles];
    const auto read = [&] {
#pragma unroll
      for (int i = 0; i < kSubtiles; ++i) codes[i].Load(stage->subtiles, first_subtile + i);
    };
    read();
    uint4 in_flight[kPerTurn] = {};
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      const std::uint32_t b = SwizzledOperand(stage->tokens);
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const auto k_of = [&](int i) { return (kPerTurn * turn + i) / kSubtiles; };
        uint4 a[kPerTurn];
#pragma unroll
        for (int i = 0; i < kPerTurn; ++i) a[i] = codes[i % kSubtiles].Decode(k_of(i));
        if (turn == kTurns - 1) read();  // The last k-tile reads its own again.
        WgmmaFence();
#pragma unroll
        for (int i = 0; i < kPerTurn; ++i) {
          Wgmma<Input, kWidth>(sums[i % kSubtiles], a[i], b + k_of(i) * kOperandMmaStride,
                               k_tile > 0 || k_of(i) > 0);
        }
        WgmmaCommit();
        WgmmaWait<1>();
        if (kOverlapKTiles && turn == 0) {
          for (const uint4& operand : in_flight) KeepUntilHere(operand, first_subtile);
          if (k_tile > 0) ring.ReleasePrevious();
        }
        if (turn == kTurns - 2 && k_tile + 1 < k_tiles) stage = &ring.Acquire();
#pragma unroll
        for (int i = 0; i < kPerTurn; ++i) in_flight[i] = a[i];
      }
      if constexpr (!kOverlapKTiles) {
        WgmmaWait<0>();
        if (k_tile + 1 < k_tiles) ring.ReleasePrevious();
      }
    }
    WgmmaWait<0>();
    ring.ReleaseLatest();
  }
};

}  // namespace expertd::gpu
