// The expert product's work, cut into numbered items.
//
// An item is a few block rows of one matrix against one tile of its expert's rows. All the up items
// come first, then all the down items, so an item only ever waits for lower numbers. Within an
// expert the tile changes fastest: items that run together then share their weights in L2.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/stages.h"

namespace expertd::gpu {

struct Item {
  const std::byte* weights = nullptr;  // The first block; null when there is no more work.
  int first_block_row = 0;
  int block_rows = 0;
  int steps = 0;
  int tile = 0;
  int first_row = 0;
  int rows = 0;
  bool down = false;
  bool sole_reader = false;  // Whether no other item reads these weights.
};

template <typename Tile>
__device__ int ItemsPerTile(const PackedShape& shape) {
  return CeilDiv(shape.block_rows, Tile::kBlocks);
}

template <typename Tile>
__device__ Item ItemOfTicket(const Pass& pass, int num_tiles, int ticket) {
  const Geometry& geometry = pass.geometry;
  const int up_items = num_tiles * ItemsPerTile<Tile>(geometry.up);
  const bool down = ticket >= up_items;
  const int number = down ? ticket - up_items : ticket;
  const PackedShape shape = down ? geometry.down : geometry.up;
  const int items_per_tile = ItemsPerTile<Tile>(shape);
  if (number >= num_tiles * items_per_tile) return {};

  const ExpertRows expert = pass.scratch.tiles[number / items_per_tile];
  const int tiles = CeilDiv(expert.rows, Tile::kTokens);
  const int rows_per_tile = RoundUp(CeilDiv(expert.rows, tiles), 8);  // Even, so none is tiny.
  const int within_expert = number - expert.first_tile * items_per_tile;
  const int tile = within_expert % tiles;
  const int first_block_row = within_expert / tiles * Tile::kBlocks;
  return {.weights = pass.experts + expert.expert * geometry.expert_bytes() +
                     (down ? geometry.up.bytes() : 0) +
                     PackedShape{first_block_row, shape.steps}.bytes(),
          .first_block_row = first_block_row,
          .block_rows = min(Tile::kBlocks, shape.block_rows - first_block_row),
          .steps = shape.steps,
          .tile = expert.first_tile + tile,
          .first_row = expert.first_row + tile * rows_per_tile,
          .rows = min(rows_per_tile, expert.rows - tile * rows_per_tile),
          .down = down,
          .sole_reader = tiles == 1};
}

}  // namespace expertd::gpu
