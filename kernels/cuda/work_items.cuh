// A list of products, cut into numbered items.
//
// An item is a pair or two of one matrix against one tile of its rows. Products are numbered in the
// order of the list, so an item only ever waits for lower numbers. Within an expert, a band of
// tiles passes over the whole matrix with the tile changing fastest: items that run together then
// share both their weights and their rows in L2.
#pragma once

#include <cstddef>

#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/stages.h"
#include "kernels/cuda/tiles.h"

namespace expertd::gpu {

struct Item {
  const std::byte* matrix = nullptr;  // Null when there is no more work.
  int pair_bytes = 0;
  int product = 0;
  int first_pair = 0;
  int pairs = 0;
  int tile = 0;
  int first_row = 0;
  int rows = 0;              // Can be 0 in a cluster's second block.
  bool sole_reader = false;  // Whether no other item reads these weights.
};

// The parts of a plan that the products read, in global or in shared memory.
struct PlanView {
  const ExpertRows* tiles;
  const int* num_tiles;
  const int* token_of_row;
  const float* weight_of_row;
};

// By one warp, so that the first item need not wait for memory to say where its weights lie.
__device__ inline void PrefetchMatrixTables(const Pass& pass, const ProductList& list) {
  constexpr int kPerSector = 32 / sizeof(HeldMatrix);
#pragma unroll 1
  for (int product = 0; product < list.count; ++product) {
    const ProductWork& work = list.products[product];
#pragma unroll 1
    for (int i = threadIdx.x % kWarpSize * kPerSector; i < (work.routed ? pass.held.count : 1);
         i += kWarpSize * kPerSector) {
      PrefetchToL1(work.matrices + i);
    }
  }
}

// By one warp. Memory is idle while the plan is made, so the first experts' weights can come to L2
// already, if they are likely to be needed.
__device__ inline void PrefetchFirstWeights(const Pass& pass, const ProductList& list) {
  constexpr int kPairsPerBlock = 8;
  const ProductWork& work = list.products[0];
  const int lane = threadIdx.x % kWarpSize;
  if (!work.routed || pass.tokens * pass.kind.top_k < pass.spec.num_experts) return;
  const int per_matrix = work.shape.pairs * work.shape.steps;
  const int pair = blockIdx.x * kPairsPerBlock + lane;
  if (lane >= kPairsPerBlock || pair / per_matrix >= pass.held.count) return;
  const HeldMatrix matrix = work.matrices[pair / per_matrix];
  PrefetchBulkToL2(matrix.data + work.shape.pairs_offset + pair % per_matrix * matrix.pair_bytes,
                   matrix.pair_bytes);
}

template <Tile kTile>
class ItemFinder {
 public:
  __device__ ItemFinder(const ProductList& list, int tokens, const PlanView& plan)
      : list_(list), tokens_(tokens), plan_(plan) {}

  // Tickets must not decrease. `await_plan` is called only once a routed product needs it.
  template <typename Waiter>
  __device__ Item Find(int ticket, const Waiter& await_plan) {
    for (; product_ < list_.count; ++product_) {
      const ProductWork& work = list_.products[product_];
      if (work.routed && planned_tiles_ < 0) {
        await_plan();
        planned_tiles_ = *plan_.num_tiles;
      }
      const int per_tile = CeilDiv(work.shape.pairs, work.item_pairs);
      const int items =
          per_tile * (work.routed ? planned_tiles_ : CeilDiv(tokens_, kTile.item_tokens()));
      if (ticket - first_ticket_ < items) {
        has_its_share_ = product_ == list_.count - 1 && items * kTile.cluster <= gridDim.x;
        return ItemOf(work, per_tile, ticket - first_ticket_);
      }
      first_ticket_ += items;
    }
    return {};
  }

  // Whether the other blocks can each take one of the items that remain. A block that waits for its
  // inputs would otherwise hoard them.
  __device__ bool has_its_share() const { return has_its_share_; }

 private:
  __device__ Item ItemOf(const ProductWork& work, int per_tile, int number) const {
    constexpr int kMostBandTiles = 16 / kTile.cluster;
    const ExpertRows expert =
        work.routed ? plan_.tiles[number / per_tile] : ExpertRows{.rows = tokens_};
    const int tiles = CeilDiv(expert.rows, kTile.item_tokens());
    int place = number - expert.first_tile * per_tile;
    int tile = 0;
    int tile_rows = expert.rows;
    if (tiles > 1) {
      const int band_tiles = CeilDiv(tiles, CeilDiv(tiles, kMostBandTiles));
      const int band_start = place / (band_tiles * per_tile) * band_tiles;
      const int this_band = min(band_tiles, tiles - band_start);
      place -= band_start * per_tile;
      tile = band_start + place % this_band;
      place /= this_band;
      tile_rows = RoundUp(CeilDiv(expert.rows, tiles),
                          kTile.granule * kTile.cluster);  // As even as granules allow.
    }
    int first_row = expert.first_row + tile * tile_rows;
    int rows = min(tile_rows, expert.rows - tile * tile_rows);
    if constexpr (kTile.cluster == 2) {
      const int half = min(RoundUp(CeilDiv(rows, 2), kTile.granule), rows);
      first_row += ClusterRank() * half;
      rows = ClusterRank() == 0 ? half : rows - half;
    }
    const HeldMatrix matrix = work.matrices[expert.expert];
    return {.matrix = matrix.data,
            .pair_bytes = matrix.pair_bytes,
            .product = product_,
            .first_pair = place * work.item_pairs,
            .pairs = min(work.item_pairs, work.shape.pairs - place * work.item_pairs),
            .tile = expert.first_tile + tile,
            .first_row = first_row,
            .rows = rows,
            .sole_reader = tiles == 1};
  }

  const ProductList& list_;
  int tokens_;
  PlanView plan_;
  int product_ = 0;
  int first_ticket_ = 0;
  int planned_tiles_ = -1;
  bool has_its_share_ = false;
};

}  // namespace expertd::gpu
