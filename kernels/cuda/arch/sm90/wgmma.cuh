// wgmma: a warpgroup's asynchronous MMA, at every width from 8 to 160.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/common/accumulator.cuh"
#include "kernels/cuda/common/memory_access.cuh"
#include "kernels/cuda/common/swizzle.h"

namespace expertd::gpu {

// A matrix descriptor counts bytes in this unit.
inline constexpr int kDescriptorUnit = 16;

// The low word of the descriptor of rows in shared memory that lie as swizzle.h says.
__device__ inline std::uint32_t SwizzledOperand(const void* rows) {
  constexpr std::uint32_t kAddressBits = 0x3FFFF;
  return (SharedAddress(rows) & kAddressBits) / kDescriptorUnit;
}

// What to add to such a word to move on to the next MMA of the k-tile, or by 64 rows.
inline constexpr int kOperandMmaStride = kMmaKBytes / kDescriptorUnit;
inline constexpr int kOperandRowsStride = kMmaRows * kKTileBytes / kDescriptorUnit;

__device__ inline std::uint64_t DescriptorOf(std::uint32_t operand) {
  constexpr std::uint32_t kSwizzle128 = 1U << 30;
  constexpr std::uint32_t kStrideOfEightRows = kSwizzleBytes / kDescriptorUnit;
  std::uint64_t descriptor;
  asm("mov.b64 %0, {%1, %2};"
      : "=l"(descriptor)
      : "r"(operand), "n"(kSwizzle128 | kStrideOfEightRows));
  return descriptor;
}

__device__ inline void WgmmaFence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void WgmmaCommit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Returns when at most kPending committed groups are unfinished.
template <int kPending>
__device__ void WgmmaWait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// PTX wants every register spelled out. Each width is given all 80 operands, and names its own.
#define EXPERTD_SUMS_8 "%0,%1,%2,%3"
#define EXPERTD_SUMS_16 EXPERTD_SUMS_8 ",%4,%5,%6,%7"
#define EXPERTD_SUMS_24 EXPERTD_SUMS_16 ",%8,%9,%10,%11"
#define EXPERTD_SUMS_32 EXPERTD_SUMS_24 ",%12,%13,%14,%15"
#define EXPERTD_SUMS_40 EXPERTD_SUMS_32 ",%16,%17,%18,%19"
#define EXPERTD_SUMS_48 EXPERTD_SUMS_40 ",%20,%21,%22,%23"
#define EXPERTD_SUMS_56 EXPERTD_SUMS_48 ",%24,%25,%26,%27"
#define EXPERTD_SUMS_64 EXPERTD_SUMS_56 ",%28,%29,%30,%31"
#define EXPERTD_SUMS_72 EXPERTD_SUMS_64 ",%32,%33,%34,%35"
#define EXPERTD_SUMS_80 EXPERTD_SUMS_72 ",%36,%37,%38,%39"
#define EXPERTD_SUMS_88 EXPERTD_SUMS_80 ",%40,%41,%42,%43"
#define EXPERTD_SUMS_96 EXPERTD_SUMS_88 ",%44,%45,%46,%47"
#define EXPERTD_SUMS_104 EXPERTD_SUMS_96 ",%48,%49,%50,%51"
#define EXPERTD_SUMS_112 EXPERTD_SUMS_104 ",%52,%53,%54,%55"
#define EXPERTD_SUMS_120 EXPERTD_SUMS_112 ",%56,%57,%58,%59"
#define EXPERTD_SUMS_128 EXPERTD_SUMS_120 ",%60,%61,%62,%63"
#define EXPERTD_SUMS_136 EXPERTD_SUMS_128 ",%64,%65,%66,%67"
#define EXPERTD_SUMS_144 EXPERTD_SUMS_136 ",%68,%69,%70,%71"
#define EXPERTD_SUMS_152 EXPERTD_SUMS_144 ",%72,%73,%74,%75"
#define EXPERTD_SUMS_160 EXPERTD_SUMS_152 ",%76,%77,%78,%79"

#define EXPERTD_WGMMA(N, KIND, OPERANDS, ...)                                                 \
  asm volatile(                                                                               \
      "{\n.reg .pred add;\nsetp.ne.b32 add, %80, 0;\n"                                        \
      "wgmma.mma_async.sync.aligned.m64n" #N KIND " {" EXPERTD_SUMS_##N "}, " OPERANDS ";\n}" \
      : EXPERTD_ALL_SUMS                                                                      \
      : "r"(static_cast<int>(accumulate)), "l"(DescriptorOf(b)), __VA_ARGS__)
#define EXPERTD_WIDTH(N)                                                                      \
  if constexpr (kWidth != N) {                                                                \
  } else if constexpr (std::is_same_v<A, uint4>) {                                            \
    EXPERTD_WGMMA(N, "k16.f32.bf16.bf16", "{%82,%83,%84,%85}, %81, add, 1, 1, 0", "r"(a.x),   \
                  "r"(a.y), "r"(a.z), "r"(a.w));                                              \
  } else if constexpr (std::is_same_v<Element, __nv_fp8_e4m3>) {                              \
    EXPERTD_WGMMA(N, "k32.f32.e4m3.e4m3", "%82, %81, add, 1, 1", "l"(DescriptorOf(a)));       \
  } else if constexpr (std::is_same_v<Element, __half>) {                                     \
    EXPERTD_WGMMA(N, "k16.f32.f16.f16", "%82, %81, add, 1, 1, 0, 0", "l"(DescriptorOf(a)));   \
  } else {                                                                                    \
    EXPERTD_WGMMA(N, "k16.f32.bf16.bf16", "%82, %81, add, 1, 1, 0, 0", "l"(DescriptorOf(a))); \
  }

// Starts d [64, kWidth] (+)= a [64, 32 bytes] times the transpose of b [kWidth, 32 bytes]. `a` is a
// SwizzledOperand or, for BF16, four registers, which are read until the MMA has finished.
template <typename Element, int kWidth, typename A>
__device__ void Wgmma(Accumulator& d, A a, std::uint32_t b, bool accumulate) {
  static_assert(kWidth % kFragmentWidth == 0 && kWidth > 0 && kWidth <= kMaxMmaWidth,
                "no instruction is spelled out for this width");
  // clang-format off
  EXPERTD_WIDTH(8) EXPERTD_WIDTH(16) EXPERTD_WIDTH(24) EXPERTD_WIDTH(32) EXPERTD_WIDTH(40)
  EXPERTD_WIDTH(48) EXPERTD_WIDTH(56) EXPERTD_WIDTH(64) EXPERTD_WIDTH(72) EXPERTD_WIDTH(80)
  EXPERTD_WIDTH(88) EXPERTD_WIDTH(96) EXPERTD_WIDTH(104) EXPERTD_WIDTH(112) EXPERTD_WIDTH(120)
  EXPERTD_WIDTH(128) EXPERTD_WIDTH(136) EXPERTD_WIDTH(144) EXPERTD_WIDTH(152) EXPERTD_WIDTH(160)
  // clang-format on
}

// Starts and commits the MMAs of one k-tile: kCount times 64 rows at `a` against the rows at `b`.
template <typename Element, int kWidth, int kCount>
EXPERTD_INLINE void WgmmaKTile(Accumulator (&d)[kCount], const void* a, const void* b,
                               bool accumulate) {
  const std::uint32_t first_a = SwizzledOperand(a);
  const std::uint32_t first_b = SwizzledOperand(b);
  WgmmaFence();
#pragma unroll
  for (int k = 0; k < kMmasPerKTile; ++k) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      Wgmma<Element, kWidth>(d[i], first_a + i * kOperandRowsStride + k * kOperandMmaStride,
                             first_b + k * kOperandMmaStride, accumulate || k > 0);
    }
  }
  WgmmaCommit();
}

// Marks where a register operand's MMA has finished, by a store that never happens. ptxas needs it
// for an operand that is still being read when its loop turns over: with no later use, it reserves
// those registers throughout the kernel, and runs out.
__device__ inline void KeepUntilHere(const uint4& operand, int never_negative) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.lt.s32 p, %4, 0;\n@p st.shared.v4.b32 [%4], {%0,%1,%2,%3};\n}" ::"r"(
          operand.x),
      "r"(operand.y), "r"(operand.z), "r"(operand.w), "r"(never_negative)
      : "memory");
}

}  // namespace expertd::gpu
