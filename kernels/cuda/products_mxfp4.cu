// MXFP4 weights, decoded into registers, with BF16 activations.
#include "kernels/cuda/multiplier.cuh"
#include "kernels/cuda/mxfp4_codes.cuh"
#include "kernels/cuda/products.cuh"

namespace expertd::gpu {
namespace {

// One thread's part of a block of weights.
struct Codes {
  __device__ void Load(const std::byte* block) {
    const int thread = threadIdx.x % kWarpgroupSize;
    words = reinterpret_cast<const decltype(words)*>(block)[thread];
    scales = reinterpret_cast<const std::uint32_t*>(block + kMxfp4CodeBytes)[thread / 4];
  }

  // The operand of a step's product `k`.
  __device__ uint4 Decode(int k) const {
    return DecodeMxfp4(words.at[k], UnpackMxfp4Scales(scales, k / 2));
  }

  Packet<std::uint32_t, kProductsPerStep> words;
  std::uint32_t scales;
};

struct Mxfp4Format {
  static constexpr Format kFormat = Format::kMxfp4;
  using Element = __nv_bfloat16;
  template <Tile kTile>
  using Multiplier = BlockMultiplier<Mxfp4Format, kTile>;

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
      for (int i = 0; i < kBlocks; ++i) operands.weights[i].Load(stage.weights[first_block + i]);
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

  // Part of a step is decoded while the products of the part before it run.
  template <int kWidth, int kBlocks, typename Reader>
  EXPERTD_INLINE static void ByWarpgroups(Reader& ring, int steps, int first_block,
                                          Accumulator (&sums)[kBlocks]) {
    constexpr int kAtOnce = kWidth <= 128 ? 2 : 1;  // As the registers allow.
    // For each width's loop, ptxas reserves throughout the kernel the operand registers that are
    // still being read when a step ends. Only narrow tiles can afford that.
    constexpr bool kOverlapSteps = kBlocks == 1;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const auto& stage = ring.Take();
      const std::uint32_t b = SwizzledOperand(stage.tokens);
      Codes codes[kBlocks];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) codes[i].Load(stage.weights[first_block + i]);
#pragma unroll
      for (int first = 0; first < kProductsPerStep; first += kAtOnce) {
        uint4 a[kAtOnce * kBlocks];
#pragma unroll
        for (int i = 0; i < kAtOnce * kBlocks; ++i)
          a[i] = codes[i % kBlocks].Decode(first + i / kBlocks);
        BeginProducts();
#pragma unroll
        for (int i = 0; i < kAtOnce * kBlocks; ++i) {
          const int k = first + i / kBlocks;
          WarpgroupProduct<Element, kWidth>(sums[i % kBlocks], a[i], b + 2 * k, step > 0 || k > 0);
        }
        CommitProducts();
        AwaitProducts<1>();  // Frees the registers of the products before these.
        if (kOverlapSteps && first == 0 && step > 0) ring.FreePrevious();
      }
      if constexpr (!kOverlapSteps) AwaitProducts<0>(), ring.FreeLatest();
    }
    if constexpr (kOverlapSteps) AwaitProducts<0>(), ring.FreeLatest();
  }
};

}  // namespace

void LaunchMxfp4Products(const Pass& pass, const ProductList& list, Chain& chain) {
  LaunchProducts<Mxfp4Format>(pass, list, chain);
}

}  // namespace expertd::gpu
