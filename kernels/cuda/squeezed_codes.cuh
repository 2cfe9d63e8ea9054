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

#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/layout.h"
#include "kernels/cuda/wgmma.cuh"

namespace expertd::gpu {

// A word for each product of a step.
using StepWords = Packet<std::uint32_t, kProductsPerStep>;

// A pair of blocks. Its escapes follow it, as StepWords, in the order of their threads.
struct SqueezedPair {
  struct Block {
    StepWords low_bytes[2][kWarpgroupSize];
    StepWords nibbles[kWarpgroupSize];
  };
  struct alignas(8) Warp {
    std::uint32_t escaping_lanes;
    std::uint16_t base;
    std::uint16_t first_escape;  // In bytes from the start of the pair.
  };

  Block blocks[2];
  Warp warps[2][kWarpgroupSize / kWarpSize];
};
static_assert(sizeof(SqueezedPair) == kLeastSqueezedBytes);

// The eight weights that a thread gives to one product.
struct SqueezedOperand {
  // The bits of four high bytes that are always kept. Rotated by 4, they are the other bits.
  static constexpr std::uint32_t kKept = 0x87878787U;
  static constexpr std::uint32_t kEveryByte = 0x01010101U;

  // Borrows pass from byte to byte, and Decode's carries undo them.
  __device__ static SqueezedOperand Encode(uint4 operand, std::uint32_t base) {
    const std::uint32_t first = __byte_perm(operand.x, operand.y, 0x7531) - base * kEveryByte;
    std::uint32_t second = __byte_perm(operand.z, operand.w, 0x7531) - base * kEveryByte;
    second = __funnelshift_r(second, second, 4);
    return {{__byte_perm(operand.x, operand.y, 0x6420), __byte_perm(operand.z, operand.w, 0x6420)},
            Select(kKept, first, second),
            Select(kKept, second, first)};
  }

  __device__ uint4 Decode(std::uint32_t base) const {
    const std::uint32_t first = Select(kKept, nibbles, escape) + base * kEveryByte;
    std::uint32_t second = Select(kKept, escape, nibbles);
    second = __funnelshift_l(second, second, 4) + base * kEveryByte;
    return {__byte_perm(low_bytes[0], first, 0x5140), __byte_perm(low_bytes[0], first, 0x7362),
            __byte_perm(low_bytes[1], second, 0x5140), __byte_perm(low_bytes[1], second, 0x7362)};
  }

  std::uint32_t low_bytes[2];
  std::uint32_t nibbles;
  std::uint32_t escape;
};

// One thread's part of a block.
class SqueezedCodes {
 public:
  // `blocks` are a stage's, where a squeezed pair starts at a plain one's place.
  __device__ void Load(const std::byte (*blocks)[BlockBytes(Format::kBf16)], int block) {
    const int thread = threadIdx.x % kWarpgroupSize;
    const std::byte* start = blocks[block & ~1];
    const auto& pair = *reinterpret_cast<const SqueezedPair*>(start);
    const SqueezedPair::Warp warp = pair.warps[block & 1][thread / kWarpSize];
    const SqueezedPair::Block& codes = pair.blocks[block & 1];
    low_bytes_[0] = codes.low_bytes[0][thread];
    low_bytes_[1] = codes.low_bytes[1][thread];
    nibbles_ = codes.nibbles[thread];
    base_ = warp.base;
    const std::uint32_t up_to_own = warp.escaping_lanes << (kWarpSize - 1 - thread % kWarpSize);
    const auto* escapes = reinterpret_cast<const StepWords*>(start + warp.first_escape);
    escape_ = {};
    if (static_cast<int>(up_to_own) < 0) escape_ = escapes[__popc(up_to_own) - 1];
  }

  // The operand of a step's product `k`.
  __device__ uint4 Decode(int k) const {
    return SqueezedOperand{
        {low_bytes_[0].at[k], low_bytes_[1].at[k]}, nibbles_.at[k], escape_.at[k]}
        .Decode(base_);
  }

 private:
  StepWords low_bytes_[2];
  StepWords nibbles_;
  StepWords escape_;
  std::uint32_t base_;
};

}  // namespace expertd::gpu
