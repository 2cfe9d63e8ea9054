// The dynamic tile scheduler: CTAs draw work indices from one atomic counter.
//
// Work tiles are numbered in the order of the GemmList, so one only ever waits for lower numbers,
// which resident CTAs already hold. That is why the kernel cannot deadlock.
//
// Within an expert, a band of token tiles passes over the whole matrix with the token tile changing
// fastest. Work tiles that run together then share both their weights and their rows in L2.
#pragma once

#include "kernels/cuda/arch/sm90/cluster.cuh"
#include "kernels/cuda/arch/sm90/dependent_launch.cuh"
#include "kernels/cuda/arch/sm90/mbarrier.cuh"
#include "kernels/cuda/gemm/gemm.h"
#include "kernels/cuda/gemm/work_tile.cuh"

namespace expertd::gpu {

// For one thread. With kOwnPlan the CTA makes the plan itself, and `planned` says when it has.
template <TileShape kTile, bool kOwnPlan>
class TileScheduler {
 public:
  EXPERTD_INLINE TileScheduler(const GemmList& list, int tokens, const PlanView& plan,
                               Mbarrier& planned, WorkQueue& queue)
      : list_(list), tokens_(tokens), plan_(plan), planned_(planned), queue_(queue) {}

  // Posts the next work tile. The last that it posts is an empty one.
  EXPERTD_INLINE void PostNext() {
    if (ended_) return;
    const WorkTile work = took_final_tile_ ? WorkTile{} : Find(DrawIndex());
    queue_.Post(next_, work);
    next_.Advance(WorkQueue::kSize);
    ended_ = work.matrix == nullptr;
  }

 private:
  // A cluster's first CTA draws for both.
  EXPERTD_INLINE int DrawIndex() {
    if constexpr (kTile.cluster == 1) return atomicAdd(list_.work_counter, 1);
    Mbarrier& sent = queue_.index_sent[next_.index];
    int& received = queue_.indices[next_.index];
    if (ClusterRank() == 0) {
      const int index = atomicAdd(list_.work_counter, 1);
      sent.SendTo(1, &received, index);
      return index;
    }
    sent.ArriveExpecting(sizeof received);
    sent.Wait(next_.parity);
    return received;
  }

  // Indices must not decrease. The plan is awaited only once a routed GEMM needs it.
  EXPERTD_INLINE WorkTile Find(int index) {
    for (; gemm_ < list_.count; ++gemm_) {
      const GemmArgs& gemm = list_.gemms[gemm_];
      if (gemm.routed && planned_tiles_ < 0) {
        if constexpr (kOwnPlan) {
          planned_.Wait(0);
        } else {
          AwaitPreviousKernel();
        }
        planned_tiles_ = *plan_.num_tiles;
      }
      const int columns = CeilDiv(gemm.shape.panels, gemm.work_panels);
      const int count =
          columns * (gemm.routed ? planned_tiles_ : CeilDiv(tokens_, kTile.cluster_tokens()));
      if (index - first_index_ < count) {
        took_final_tile_ = gemm_ == list_.count - 1 && count * kTile.cluster <= gridDim.x;
        return TileAt(gemm, columns, index - first_index_);
      }
      first_index_ += count;
    }
    return {};
  }

  struct GridCell {
    int tile;  // Among the expert's token tiles.
    int column;
  };

  // The cell number `index` of one expert's grid, whose bands are as even as they can be.
  EXPERTD_INLINE static GridCell RasterizeInBands(int tiles, int columns, int index) {
    constexpr int kMaxCtasPerColumn = 16;  // Of a band. They read the same weights together.
    constexpr int kMaxBandTiles = kMaxCtasPerColumn / kTile.cluster;
    const int band_tiles = CeilDiv(tiles, CeilDiv(tiles, kMaxBandTiles));
    const int band_start = index / (band_tiles * columns) * band_tiles;
    const int this_band = min(band_tiles, tiles - band_start);
    const int in_band = index - band_start * columns;
    return {.tile = band_start + in_band % this_band, .column = in_band / this_band};
  }

  // Narrows a token tile to this CTA's part of it.
  EXPERTD_INLINE static void SplitInCluster(int& first_row, int& rows) {
    const int first_ctas_rows = min(RoundUp(CeilDiv(rows, 2), kTile.token_granule), rows);
    first_row += ClusterRank() * first_ctas_rows;
    rows = ClusterRank() == 0 ? first_ctas_rows : rows - first_ctas_rows;
  }

  // A GEMM's work tiles form a grid, with a row for each token tile and `columns` runs of panels.
  EXPERTD_INLINE WorkTile TileAt(const GemmArgs& gemm, int columns, int index) const {
    const ExpertRows expert =
        gemm.routed ? plan_.token_tiles[index / columns] : ExpertRows{.rows = tokens_};
    const int tiles = CeilDiv(expert.rows, kTile.cluster_tokens());
    const int in_expert = index - expert.first_token_tile * columns;
    GridCell cell = {.tile = 0, .column = in_expert};
    int tile_rows = expert.rows;
    if (tiles > 1) {
      cell = RasterizeInBands(tiles, columns, in_expert);
      // The expert's token tiles are as even as their granule allows.
      tile_rows = RoundUp(CeilDiv(expert.rows, tiles), kTile.token_granule * kTile.cluster);
    }
    const auto [tile, column] = cell;
    int first_row = expert.first_row + tile * tile_rows;
    int rows = min(tile_rows, expert.rows - tile * tile_rows);
    if constexpr (kTile.cluster == 2) SplitInCluster(first_row, rows);
    const HeldMatrix matrix = gemm.matrices[expert.expert];
    const int first_panel = column * gemm.work_panels;
    return {.matrix = matrix.data,
            .tile_bytes = matrix.tile_bytes,
            .gemm = gemm_,
            .first_panel = first_panel,
            .panels = min(gemm.work_panels, gemm.shape.panels - first_panel),
            .token_tile = expert.first_token_tile + tile,
            .first_row = first_row,
            .rows = rows,
            .sole_reader = tiles == 1};
  }

  const GemmList& list_;
  int tokens_;
  PlanView plan_;
  Mbarrier& planned_;
  WorkQueue& queue_;
  RingState next_;
  int gemm_ = 0;
  int first_index_ = 0;  // Of that GEMM.
  int planned_tiles_ = -1;
  // Set when the last GEMM has at most one work tile for each CTA, so as to stop after taking one.
  // A CTA that waits for its inputs would otherwise queue several, while others are idle.
  bool took_final_tile_ = false;
  bool ended_ = false;
};

}  // namespace expertd::gpu
