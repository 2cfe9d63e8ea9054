// BF16 weights in little more than 12 bits, with no bit lost.
//
// A weight's low byte is kept whole. Its high byte, less a base that a warp's 1,024 weights share,
// is split in two. The sign and the lowest three bits are kept for every weight, and span 16 powers
// of two. The other four bits are zero in nearly all weights, and are kept only for the threads
// that have one outside that span: they are such a thread's escape. Decoding takes the same eight
// instructions for eight weights, with an escape or without.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/common/packet.cuh"
#include "kernels/cuda/common/warp.cuh"
#include "kernels/cuda/formats/bf16_squeeze.h"

namespace expertd::gpu {

// The bits of `ones` where `mask` is set, and else those of `zeros`. Written in C++, it would take
// two instructions for a constant mask.
__device__ inline std::uint32_t Select(std::uint32_t mask, std::uint32_t ones,
                                       std::uint32_t zeros) {
  std::uint32_t bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(bits) : "r"(mask), "r"(ones), "r"(zeros));
  return bits;
}

// A word for each MMA of a k-tile.
using KTileWords = Packet<std::uint32_t, kMmasPerKTile>;

// A weight tile. Its escapes follow it, as KTileWords, in the order of their threads.
struct SqueezedTile {
  struct Subtile {
    KTileWords low_bytes[2][kWarpgroupSize];
    KTileWords nibbles[kWarpgroupSize];
  };
  struct alignas(8) Warp {
    std::uint32_t escaping_lanes;
    std::uint16_t base;
    std::uint16_t first_escape;  // In bytes from the start of the tile.
  };

  Subtile subtiles[kSubtilesPerPanel];
  Warp warps[kSubtilesPerPanel][kWarpsPerWarpgroup];
};
static_assert(sizeof(SqueezedTile) == kLeastSqueezedBytes, "the loader sizes memory by it");

// The eight weights that a thread gives to one MMA.
struct SqueezedOperand {
  // The bits of four high bytes that are always kept. Rotated by 4, they are the other bits.
  static constexpr std::uint32_t kKept = 0x87878787U;
  static constexpr std::uint32_t kEveryByte = 0x01010101U;

  // Selectors for __byte_perm: from four weights to their high or low bytes, and back.
  static constexpr std::uint32_t kHighBytes = 0x7531;
  static constexpr std::uint32_t kLowBytes = 0x6420;
  static constexpr std::uint32_t kFirstTwo = 0x5140;
  static constexpr std::uint32_t kLastTwo = 0x7362;

  // Borrows pass from byte to byte, and Decode's carries undo them.
  __device__ static SqueezedOperand Encode(uint4 operand, std::uint32_t base) {
    const std::uint32_t first = __byte_perm(operand.x, operand.y, kHighBytes) - base * kEveryByte;
    std::uint32_t second = __byte_perm(operand.z, operand.w, kHighBytes) - base * kEveryByte;
    second = __funnelshift_r(second, second, 4);
    return {{__byte_perm(operand.x, operand.y, kLowBytes),
             __byte_perm(operand.z, operand.w, kLowBytes)},
            Select(kKept, first, second),
            Select(kKept, second, first)};
  }

  __device__ uint4 Decode(std::uint32_t base) const {
    const std::uint32_t first = Select(kKept, nibbles, escape) + base * kEveryByte;
    std::uint32_t second = Select(kKept, escape, nibbles);
    second = __funnelshift_l(second, second, 4) + base * kEveryByte;
    return {__byte_perm(low_bytes[0], first, kFirstTwo), __byte_perm(low_bytes[0], first, kLastTwo),
            __byte_perm(low_bytes[1], second, kFirstTwo),
            __byte_perm(low_bytes[1], second, kLastTwo)};
  }

  std::uint32_t low_bytes[2];
  std::uint32_t nibbles;
  std::uint32_t escape;
};

// One thread's part of a subtile, for gemm/mainloop_decoded.cuh.
class SqueezedDecoder {
 public:
  static constexpr int kSubtileBytes = kSwizzledSubtileBytes;

  // In a stage, a squeezed tile starts at a plain one's place.
  __device__ void Load(const std::byte (*subtiles)[kSubtileBytes], int index) {
    const int thread = threadIdx.x % kWarpgroupSize;
    const std::byte* start = subtiles[index & ~1];
    const auto& tile = *reinterpret_cast<const SqueezedTile*>(start);
    const SqueezedTile::Warp warp = tile.warps[index & 1][thread / kWarpSize];
    const SqueezedTile::Subtile& codes = tile.subtiles[index & 1];
    low_bytes_[0] = codes.low_bytes[0][thread];
    low_bytes_[1] = codes.low_bytes[1][thread];
    nibbles_ = codes.nibbles[thread];
    base_ = warp.base;
    // This lane's bit, on top of those of the lanes before it.
    const std::uint32_t up_to_own = warp.escaping_lanes << (kWarpSize - 1 - thread % kWarpSize);
    const auto* escapes = reinterpret_cast<const KTileWords*>(start + warp.first_escape);
    escape_ = {};
    if (static_cast<int>(up_to_own) < 0) escape_ = escapes[__popc(up_to_own) - 1];
  }

  __device__ uint4 Decode(int k) const {
    return SqueezedOperand{
        {low_bytes_[0].at[k], low_bytes_[1].at[k]}, nibbles_.at[k], escape_.at[k]}
        .Decode(base_);
  }

 private:
  KTileWords low_bytes_[2];
  KTileWords nibbles_;
  KTileWords escape_;
  std::uint32_t base_;
};

}  // namespace expertd::gpu
