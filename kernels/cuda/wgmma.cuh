// Hopper's asynchronous warpgroup product, at every width from 8 to 160.
#pragma once

#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/ptx.cuh"

// Sums stay in registers only if every function and lambda that sees them is inlined.
#define EXPERTD_INLINE __device__ __forceinline__
#define EXPERTD_INLINE_LAMBDA __attribute__((always_inline))

namespace expertd::gpu {

inline constexpr int kWarpgroupSize = 4 * kWarpSize;
inline constexpr int kMaxProductWidth = 160;

// One thread's part of a [64, N] result. For lane 4 * g + q of warp w, at[j][half][c] is row
// 16 * w + 8 * half + g, column 8 * j + 2 * q + c. A narrower product uses the first N / 8.
struct Accumulator {
  float at[kMaxProductWidth / 8][2][2];
};

// Describes rows of 128 bytes in shared memory, 1024-aligned and swizzled as layout.h says. Adding
// 2 to it moves 32 bytes along the rows.
__device__ inline std::uint32_t SwizzledOperand(const void* rows) {
  return (SharedAddress(rows) & 0x3FFFF) >> 4;
}

__device__ inline std::uint64_t DescriptorOf(std::uint32_t operand) {
  constexpr std::uint32_t kSwizzle128 = 1U << 30;
  constexpr std::uint32_t kStrideOfEightRows = 1024 >> 4;
  std::uint64_t descriptor;
  asm("mov.b64 %0, {%1, %2};"
      : "=l"(descriptor)
      : "r"(operand), "n"(kSwizzle128 | kStrideOfEightRows));
  return descriptor;
}

__device__ inline void BeginProducts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void CommitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Returns when at most kPending committed groups are unfinished.
template <int kPending>
__device__ void AwaitProducts() {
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

#define EXPERTD_FOUR(j) \
  "+f"(d.at[j][0][0]), "+f"(d.at[j][0][1]), "+f"(d.at[j][1][0]), "+f"(d.at[j][1][1])
#define EXPERTD_TWENTY(j)                                                         \
  EXPERTD_FOUR(j), EXPERTD_FOUR(j + 1), EXPERTD_FOUR(j + 2), EXPERTD_FOUR(j + 3), \
      EXPERTD_FOUR(j + 4)
#define EXPERTD_ALL_SUMS \
  EXPERTD_TWENTY(0), EXPERTD_TWENTY(5), EXPERTD_TWENTY(10), EXPERTD_TWENTY(15)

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

// The products in one step. Each takes 32 bytes of every row.
inline constexpr int kProductsPerStep = 4;

// Starts d [64, kWidth] (+)= a [64, 32 bytes] times the transpose of b [kWidth, 32 bytes]. `a` is a
// SwizzledOperand or, for BF16, four registers, which are read until the product has finished.
template <typename Element, int kWidth, typename A>
__device__ void WarpgroupProduct(Accumulator& d, A a, std::uint32_t b, bool accumulate) {
  static_assert(kWidth % 8 == 0 && kWidth >= 8 && kWidth <= kMaxProductWidth);
  // clang-format off
  EXPERTD_WIDTH(8) EXPERTD_WIDTH(16) EXPERTD_WIDTH(24) EXPERTD_WIDTH(32) EXPERTD_WIDTH(40)
  EXPERTD_WIDTH(48) EXPERTD_WIDTH(56) EXPERTD_WIDTH(64) EXPERTD_WIDTH(72) EXPERTD_WIDTH(80)
  EXPERTD_WIDTH(88) EXPERTD_WIDTH(96) EXPERTD_WIDTH(104) EXPERTD_WIDTH(112) EXPERTD_WIDTH(120)
  EXPERTD_WIDTH(128) EXPERTD_WIDTH(136) EXPERTD_WIDTH(144) EXPERTD_WIDTH(152) EXPERTD_WIDTH(160)
  // clang-format on
}

// Starts and commits one step of consecutive blocks of 64 rows at `a` against the rows at `b`.
template <typename Element, int kWidth, int kBlocks>
EXPERTD_INLINE void StartProducts(Accumulator (&d)[kBlocks], const void* a, const void* b,
                                  bool accumulate) {
  constexpr int kBlockStride = 64 * 128 / 16;
  const std::uint32_t first_a = SwizzledOperand(a);
  const std::uint32_t first_b = SwizzledOperand(b);
  BeginProducts();
#pragma unroll
  for (int i = 0; i < kProductsPerStep * kBlocks; ++i) {
    const int k = i / kBlocks;
    WarpgroupProduct<Element, kWidth>(d[i % kBlocks], first_a + i % kBlocks * kBlockStride + 2 * k,
                                      first_b + 2 * k, accumulate || k > 0);
  }
  CommitProducts();
}

// Keeps the compiler from moving reads of `d` above the AwaitProducts that precedes this.
__device__ inline void PinAccumulator(Accumulator& d) {
  asm volatile("" : EXPERTD_ALL_SUMS::"memory");
}

// A store that never happens, for an operand that a product still reads when its loop turns over.
// Without a later use, ptxas reserves those registers throughout the kernel, and runs out.
__device__ inline void KeepUntilHere(const uint4& operand, int never_negative) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.lt.s32 p, %4, 0;\n@p st.shared.v4.b32 [%4], {%0,%1,%2,%3};\n}" ::"r"(
          operand.x),
      "r"(operand.y), "r"(operand.z), "r"(operand.w), "r"(never_negative)
      : "memory");
}

// Zeroes the columns from kFirst on. ptxas would serialise the products if the zeros were made
// after the first had begun.
template <int kFirst = 0, int kBlocks>
EXPERTD_INLINE void Clear(Accumulator (&sums)[kBlocks]) {
#pragma unroll
  for (Accumulator& block : sums) {
#pragma unroll
    for (int i = kFirst / 2; i < kMaxProductWidth / 2; ++i) block.at[i / 4][i / 2 % 2][i % 2] = 0;
    PinAccumulator(block);
  }
}

}  // namespace expertd::gpu
