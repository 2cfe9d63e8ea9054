// E4M3 weights and activations. The tensor cores sum FP8 products in fewer bits than FP32 has, so
// each step starts from zero, and is then scaled and added to FP32 sums.
#include "kernels/cuda/products.cuh"

namespace expertd::gpu {
namespace {

struct Fp8Format {
  static constexpr Format kFormat = Format::kFp8Block;
  using Element = __nv_bfloat16;

  template <int kWidth, int kBlocks, typename Reader>
  EXPERTD_INLINE static void Accumulate(Reader& ring, int steps, int first_block,
                                        Accumulator (&sums)[kBlocks]) {
    constexpr int kAtOnce = kWidth <= 88 ? kBlocks : 1;  // As the registers allow.
    Accumulator parts[kAtOnce];
    Clear(parts);
    Clear(sums);
    __builtin_assume(steps > 0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const auto& stage = ring.Take();
      const std::uint64_t a = SwizzledOperand(stage.weights[first_block]);
      const std::uint64_t b = SwizzledOperand(stage.tokens);
#pragma unroll
      for (int first = 0; first < kBlocks; first += kAtOnce) {
        BeginProducts();
#pragma unroll
        for (int i = 0; i < kProductsPerStep * kAtOnce; ++i) {
          const int k = i / kAtOnce;
          const int block = first + i % kAtOnce;
          WarpgroupProduct<__nv_fp8_e4m3, kWidth>(
              parts[i % kAtOnce], a + block * (BlockBytes(kFormat) / 16) + 2 * k, b + 2 * k, k > 0);
        }
        CommitProducts();
        const StepScales weights = ring.scales().weights[first_block / 2];
        AwaitProducts<0>();
        for (Accumulator& part : parts) PinAccumulator(part);
        Promote<kWidth>(parts, weights, ring.scales().tokens, &sums[first]);
      }
      ring.FreeLatest();
    }
  }

  template <int kWidth, int kBlocks>
  EXPERTD_INLINE static void Promote(const Accumulator (&parts)[kBlocks], const StepScales& weights,
                                     const float* tokens, Accumulator* sums) {
#pragma unroll
    for (int j = 0; j < kWidth / 8; ++j) {
      const auto pair = reinterpret_cast<const Packet<float, 2>*>(tokens)[4 * j + threadIdx.x % 4];
#pragma unroll
      for (int i = 0; i < 4 * kBlocks; ++i) {
        const int half = i / 2 % 2;
        float& sum = sums[i / 4].at[j][half][i % 2];
        sum = fmaf(parts[i / 4].at[j][half][i % 2], weights.of_half[half] * pair.at[i % 2], sum);
      }
    }
  }
};

}  // namespace

void LaunchFp8Products(const ProductList& list, Chain& chain) {
  LaunchProducts<Fp8Format>(list, chain);
}

}  // namespace expertd::gpu
