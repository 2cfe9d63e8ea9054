// Weights that each thread decodes into registers, with BF16 activations.
#pragma once

#include "kernels/cuda/multiplier.cuh"

namespace expertd::gpu {

// `Codes` is one thread's part of a block: `Load` reads it from a stage's blocks, and `Decode`
// gives the operand of one of the step's products.
template <typename Codes>
struct DecodedFormat {
  using Element = __nv_bfloat16;
  static constexpr bool kThreadsRead = true;

  // Both instructions give the same bits. With few tokens, decoding is all the work, and warps do
  // it faster if they need not wait for each other.
  template <int kWidth, int kBlocks, typename Reader>
  EXPERTD_INLINE static void Accumulate(Reader& ring, int steps, int first_block,
                                        Accumulator (&sums)[kBlocks]) {
    __builtin_assume(steps > 0);
    if constexpr (kWidth <= 16) {
      ByWarps<kWidth>(ring, steps, first_block, sums);
    } else {
      ByWarpgroups<kWidth>(ring, steps, first_block, sums);
    }
  }

  // A step is read while the one before it is decoded.
  template <int kWidth, int kBlocks, typename Reader>
  EXPERTD_INLINE static void ByWarps(Reader& ring, int steps, int first_block,
                                     Accumulator (&sums)[kBlocks]) {
    struct Operands {
      Codes weights[kBlocks];
      uint4 tokens[kWidth / 8][2];
    };
    const auto read = [&](Operands& operands) {
      const auto& stage = ring.TakeForLoads();
      const int lane = threadIdx.x % kWarpSize;
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) operands.weights[i].Load(stage.weights, first_block + i);
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i) {
        operands.tokens[i / 2][i % 2] =
            LoadMatrices(stage.tokens[i / 2 * 8] + SwizzledOffset(lane % 8, i % 2 * 4 + lane / 8));
      }
      ring.FreeLatest();
    };
    const auto multiply = [&](const Operands& operands) EXPERTD_INLINE_LAMBDA {
#pragma unroll
      for (int i = 0; i < kProductsPerStep * kBlocks; ++i) {
        const int k = i / kBlocks;
        const uint4 a = operands.weights[i % kBlocks].Decode(k);
#pragma unroll
        for (int j = 0; j < kWidth / 8; ++j) {
          const uint4 b = operands.tokens[j][k / 2];
          WarpProduct<Element>(reinterpret_cast<float(&)[4]>(sums[i % kBlocks].at[j]), a,
                               k % 2 == 0 ? uint2{b.x, b.y} : uint2{b.z, b.w});
        }
      }
    };
    Clear(sums);
    Operands even, odd;
    read(even);
#pragma unroll 1
    for (; steps > 2; steps -= 2) read(odd), multiply(even), read(even), multiply(odd);
    if (steps == 2) read(odd), multiply(even), even = odd;
    multiply(even);
  }

  // Two products' operands are decoded while the two before them run, and the next step's codes are
  // read before this one's last products start. The blocks take turns, since a product that follows
  // one on the same sums must wait for it.
  template <int kWidth, int kBlocks, typename Reader>
  EXPERTD_INLINE static void ByWarpgroups(Reader& ring, int steps, int first_block,
                                          Accumulator (&sums)[kBlocks]) {
    constexpr int kTurns = kProductsPerStep * kBlocks / 2;
    constexpr bool kOverlapSteps = kWidth <= 144;  // As the registers allow.
    const auto* stage = &ring.Take();
    Codes codes[kBlocks];
    const auto read = [&] {
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) codes[i].Load(stage->weights, first_block + i);
    };
    read();
    uint4 running[2] = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const std::uint32_t b = SwizzledOperand(stage->tokens);
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const bool last = turn == kTurns - 1;
        uint4 a[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) a[i] = codes[i % kBlocks].Decode((2 * turn + i) / kBlocks);
        if (last) read();  // The last step reads its own again.
        BeginProducts();
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int k = (2 * turn + i) / kBlocks;
          WarpgroupProduct<Element, kWidth>(sums[i % kBlocks], a[i], b + 2 * k, step > 0 || k > 0);
        }
        CommitProducts();
        AwaitProducts<1>();
        if (kOverlapSteps && turn == 0) {
          for (const uint4& operand : running) KeepUntilHere(operand, first_block);
          if (step > 0) ring.FreePrevious();
        }
        if (turn == kTurns - 2 && step + 1 < steps) stage = &ring.Take();
        running[0] = a[0], running[1] = a[1];
      }
      if constexpr (!kOverlapSteps) {
        AwaitProducts<0>();
        if (step + 1 < steps) ring.FreePrevious();
      }
    }
    AwaitProducts<0>();
    ring.FreeLatest();
  }
};

}  // namespace expertd::gpu
