// Which sums of a work tile a consumer thread holds, as the epilogue needs to know it.
//
// In either layout a thread has some token pairs j, with tokens c = 0 and 1, against some row pairs
// i, with halves 0 and 1 (weight_layout.h). The row pairs come in kRuns runs of kRunPairs
// neighbours, one run every kRunStride pairs. A layout gives:
//   Sum(sums, j, i, half, c)   the accumulator;
//   first_token() + TokenOffset(j, c)   the token's row in the work tile;
//   first_row_pair()   the row pair i = 0, counted from the start of the work tile;
//   first_panel(), kPanels   the work tile's panels that the thread has a part in;
//   PackedRowOf(i, half)   the weights' row, counted from the start of the work tile;
//   kFragments, kFragmentsPerBranch, InUse(fragment)   which of the Accumulators' fragments to work
//   on; ShareMax, SyncMaxima, GroupMax   a token's largest magnitude over the threads of a scale
//   group.
#pragma once

#include <cuda_bf16.h>

#include "kernels/cuda/common/accumulator.cuh"
#include "kernels/cuda/common/packet.cuh"
#include "kernels/cuda/gemm/gemm.h"

namespace expertd::gpu {

static_assert(kSubtileRows == kMmaRows, "a subtile is one MMA's rows");

// Warpgroup 0 has the producers, and the consumers follow it.
EXPERTD_INLINE int ConsumerIndex() { return Uniform(threadIdx.x / kWarpgroupSize - 1); }

// Weights are the MMA's 64-row operand, and tokens its narrow one ("swap AB"), so that a token tile
// pads to 8. A consumer has one or two subtiles, and all the tokens.
template <TileShape kTile>
class WeightsAsRows {
  static constexpr int kWarpsPerPanel = kWarpsPerWarpgroup * kTile.consumers / kTile.panels;

 public:
  static constexpr int kSubtiles = kSubtilesPerPanel * kTile.panels / kTile.consumers;
  static_assert(kSubtiles == 1 || kSubtiles == 2, "a consumer has a panel, or half of one");
  using Sums = Accumulator[kSubtiles];

  // Whether the sums leave no registers to spare during the main loop.
  static constexpr bool kRegistersTight = kTile.tokens > 64;
  static constexpr int kPanels = 1;
  static constexpr int kRuns = 1;
  static constexpr int kRunPairs = kSubtiles;
  static constexpr int kRunStride = 0;
  static constexpr int kFragments = kTile.tokens / kFragmentWidth;
  static constexpr int kTokenPairs = kFragments;
  // Work stops only after a multiple of this many fragments, since a branch keeps the compiler from
  // overlapping what lies on its two sides.
  static constexpr int kFragmentsPerBranch = kRegistersTight ? 4 : 1;

  // In shared memory: each warp's largest magnitudes, by token pair and panel.
  struct Maxima {
    Packet<__nv_bfloat162, kWarpsPerPanel> at[kTile.tokens / 2][kTile.panels];
  };

  // Successive work tiles that quantise must alternate `maxima`.
  EXPERTD_INLINE WeightsAsRows(int first_subtile, int rows, Maxima* maxima)
      : first_subtile_(first_subtile), rows_(rows), maxima_(maxima) {}

  EXPERTD_INLINE static float& Sum(Sums& sums, int j, int i, int half, int c) {
    return sums[i].at[j][half][c];
  }

  EXPERTD_INLINE int rows() const { return rows_; }
  EXPERTD_INLINE bool InUse(int fragment) const {
    return fragment % kFragmentsPerBranch != 0 || fragment * kFragmentWidth < rows_;
  }
  EXPERTD_INLINE static int first_token() { return AccumulatorColumn(); }
  static constexpr int TokenOffset(int j, int c) { return j * kFragmentWidth + c; }

  EXPERTD_INLINE int first_panel() const { return first_subtile_ / kSubtilesPerPanel; }
  EXPERTD_INLINE int first_row_pair() const {
    const int quad = threadIdx.x % kWarpgroupSize / kQuadLanes;
    return first_panel() * kPanelRowPairs + quad * kSubtilesPerPanel +
           first_subtile_ % kSubtilesPerPanel;
  }
  EXPERTD_INLINE int PackedRowOf(int i, int half) const {
    return (first_subtile_ + i) * kSubtileRows + AccumulatorRow(half);
  }

  // A panel's rows are spread over the quads of several warps, which meet in shared memory.
  EXPERTD_INLINE void ShareMax(int j, int /*panel*/, __nv_bfloat162 most) {
#pragma unroll
    for (int distance = kQuadLanes; distance < kWarpSize; distance *= 2) {
      most = __hmax2(most, __shfl_xor_sync(kAllLanes, most, distance));
    }
    const int warp = (threadIdx.x / kWarpSize - kWarpsPerWarpgroup) % kWarpsPerPanel;
    if (threadIdx.x % kWarpSize < kQuadLanes) {
      maxima_->at[PairIndex(j)][first_panel()].at[warp] = most;
    }
  }

  // Every consumer must call it, whether it has outputs or not.
  EXPERTD_INLINE static void SyncMaxima() { SyncNamedBarrier<kTile.consumers * kWarpgroupSize>(); }

  template <int kGroupPanels>
  EXPERTD_INLINE __nv_bfloat162 GroupMax(int j, int /*panel*/) const {
    __nv_bfloat162 most = {};
#pragma unroll
    for (int p = 0; p < kGroupPanels; ++p) {
      const auto warps = maxima_->at[PairIndex(j)][kGroupPanels == 1 ? first_panel() : p];
      for (const __nv_bfloat162 value : warps.at) most = __hmax2(most, value);
    }
    return most;
  }

 private:
  // Among all the token pairs of the tile.
  EXPERTD_INLINE static int PairIndex(int j) { return kQuadLanes * j + threadIdx.x % kQuadLanes; }

  int first_subtile_;
  int rows_;
  Maxima* maxima_;
};

// Tokens are the MMA's 64 rows, and a panel its 128 columns. A consumer has 64 tokens, and both
// panels. A thread has one token pair, and a quad has all of that pair's outputs.
class TokensAsRows {
 public:
  static constexpr int kPanels = 2;
  using Sums = Accumulator[kPanels];

  static constexpr bool kRegistersTight = true;
  static constexpr int kRunPairs = 4;
  static constexpr int kRunStride = kQuadLanes * kRunPairs;
  static constexpr int kRuns = kPanels * kPanelRowPairs / kRunStride;
  // The main loop reorders the MMA's result: a panel's fragment i is the thread's row pair i.
  static constexpr int kFragments = kPanelRowPairs / kQuadLanes;
  static constexpr int kTokenPairs = 1;
  static constexpr int kFragmentsPerBranch = 4;

  EXPERTD_INLINE TokensAsRows(int consumers_first_token, int rows)
      : consumers_first_token_(consumers_first_token), rows_(rows) {}

  EXPERTD_INLINE static float& Sum(Sums& sums, int /*j*/, int i, int half, int c) {
    return sums[i / kFragments].at[i % kFragments][half][c];
  }

  // Where the MMA leaves that sum, for row pair i of one panel. Its columns are the packed rows.
  EXPERTD_INLINE static float MmaResult(const Accumulator& d, int i, int half, int c) {
    const int column = FirstLanesRow(i, half);
    return d.at[column / kFragmentWidth][c][column % 2];
  }

  EXPERTD_INLINE int rows() const { return rows_; }
  EXPERTD_INLINE static bool InUse(int /*fragment*/) { return true; }
  EXPERTD_INLINE int first_token() const { return consumers_first_token_ + AccumulatorRow(0); }
  static constexpr int TokenOffset(int /*j*/, int c) { return c * (kWarpRows / 2); }

  EXPERTD_INLINE static int first_panel() { return 0; }
  EXPERTD_INLINE static int first_row_pair() { return threadIdx.x % kQuadLanes * kRunPairs; }
  EXPERTD_INLINE static int PackedRowOf(int i, int half) {
    return FirstLanesRow(i, half) + AccumulatorColumn();
  }

  EXPERTD_INLINE void ShareMax(int /*j*/, int panel, __nv_bfloat162 most) {
#pragma unroll
    for (int distance = 1; distance < kQuadLanes; distance *= 2) {
      most = __hmax2(most, __shfl_xor_sync(kAllLanes, most, distance));
    }
    maxima_[panel] = most;
  }

  EXPERTD_INLINE static void SyncMaxima() {}

  template <int kGroupPanels>
  EXPERTD_INLINE __nv_bfloat162 GroupMax(int /*j*/, int panel) const {
    return kGroupPanels == 1 ? maxima_[panel] : __hmax2(maxima_[0], maxima_[1]);
  }

 private:
  static constexpr int FirstLanesRow(int i, int half) {
    return PackedRow(i / kRunPairs * kRunStride + i % kRunPairs, half);
  }

  int consumers_first_token_;
  int rows_;
  __nv_bfloat162 maxima_[kPanels];
};

}  // namespace expertd::gpu
