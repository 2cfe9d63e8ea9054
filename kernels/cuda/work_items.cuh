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
  int product = 0;
  int first_pair = 0;
  int pairs = 0;
  int tile = 0;
  int first_row = 0;
  int rows = 0;
  bool sole_reader = false;  // Whether no other item reads these weights.
};

template <Tile kTile>
class ItemFinder {
 public:
  __device__ explicit ItemFinder(const ProductList& list) : list_(list) {}

  // Tickets must not decrease. The plan is awaited only once a routed product needs it.
  __device__ Item Find(int ticket) {
    for (; product_ < list_.count; ++product_) {
      const ProductWork& work = list_.products[product_];
      if (work.routed && planned_tiles_ < 0) {
        AwaitPreviousKernel();
        planned_tiles_ = *list_.num_tiles;
      }
      const int per_tile = CeilDiv(work.shape.pairs, kTile.pairs);
      const int items =
          per_tile * (work.routed ? planned_tiles_ : CeilDiv(list_.tokens, kTile.tokens));
      if (ticket - first_ticket_ < items) return ItemOf(work, per_tile, ticket - first_ticket_);
      first_ticket_ += items;
    }
    return {};
  }

 private:
  __device__ Item ItemOf(const ProductWork& work, int per_tile, int number) const {
    constexpr int kMostBandTiles = 16;
    const ExpertRows expert =
        work.routed ? list_.tiles[number / per_tile] : ExpertRows{.rows = list_.tokens};
    const int tiles = CeilDiv(expert.rows, kTile.tokens);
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
      tile_rows = RoundUp(CeilDiv(expert.rows, tiles), 8);  // Even, so that none is tiny.
    }
    return {.matrix = work.matrices + expert.expert * work.shape.bytes,
            .product = product_,
            .first_pair = place * kTile.pairs,
            .pairs = min(kTile.pairs, work.shape.pairs - place * kTile.pairs),
            .tile = expert.first_tile + tile,
            .first_row = expert.first_row + tile * tile_rows,
            .rows = min(tile_rows, expert.rows - tile * tile_rows),
            .sole_reader = tiles == 1};
  }

  const ProductList& list_;
  int product_ = 0;
  int first_ticket_ = 0;
  int planned_tiles_ = -1;
};

}  // namespace expertd::gpu
