// How an MMA operand lies in shared memory: rows of one k-tile, in the 128-byte swizzle.
#pragma once

namespace expertd::gpu {

// A k-tile is this much of each row of activations: 64 inputs in 16 bits, or 128 in FP8.
inline constexpr int kKTileBytes = 128;

// One MMA instruction takes this much of each row.
inline constexpr int kMmaKBytes = 32;
inline constexpr int kMmasPerKTile = kKTileBytes / kMmaKBytes;

// The swizzle permutes the chunks of each row, in a pattern that repeats every 8 rows.
inline constexpr int kChunkBytes = 16;
inline constexpr int kChunksPerRow = kKTileBytes / kChunkBytes;
inline constexpr int kSwizzleRows = 8;
inline constexpr int kSwizzleBytes = kSwizzleRows * kKTileBytes;  // An operand's alignment.

// The byte offset of a row's chunk. Each column of chunks is spread over all the banks.
constexpr int SwizzledOffset(int row, int chunk) {
  return row * kKTileBytes + (chunk ^ (row % kSwizzleRows)) * kChunkBytes;
}

}  // namespace expertd::gpu
