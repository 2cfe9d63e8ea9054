// E4M3 weights and activations. The tensor cores sum FP8 products in fewer bits than FP32 has, so
// each step starts from zero, and is then scaled and added to FP32 sums.
#include "kernels/cuda/fp8_wide.cuh"
#include "kernels/cuda/multiplier.cuh"
#include "kernels/cuda/products.cuh"

namespace expertd::gpu {
namespace {

struct Fp8Format {
  static constexpr Format kFormat = Format::kFp8Block;
  using Element = __nv_bfloat16;
  static constexpr bool kThreadsRead = true;
  template <Tile kTile>
  using Multiplier = std::conditional_t<kTile.granule == kBlockRows, Fp8WideMultiplier<kTile>,
                                        BlockMultiplier<Fp8Format, kTile>>;

  template <int kWidth, int kBlocks, typename Reader>
  EXPERTD_INLINE static void Accumulate(Reader& ring, int steps, int first_block,
                                        Accumulator (&sums)[kBlocks]) {
    Accumulator parts[kBlocks];
    Clear(parts);
    Clear(sums);
    __builtin_assume(steps > 0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const auto& stage = ring.Take();
      StartProducts<__nv_fp8_e4m3, kWidth>(parts, stage.weights[first_block], stage.tokens, false);
      const StepScales weights = ring.scales().weights[first_block / 2];
      Packet<float, 2> tokens[kWidth / 8];
#pragma unroll
      for (int j = 0; j < kWidth / 8; ++j) {
        tokens[j] = reinterpret_cast<const Packet<float, 2>*>(
            ring.scales().tokens)[4 * j + threadIdx.x % 4];
      }
      AwaitProducts<0>();
      ring.FreeLatest();
      for (Accumulator& part : parts) PinAccumulator(part);
#pragma unroll
      for (int i = 0; i < kWidth / 2 * kBlocks; ++i) {
        const int j = i / 4 / kBlocks, block = i / 4 % kBlocks, half = i / 2 % 2, c = i % 2;
        float& sum = sums[block].at[j][half][c];
        sum = fmaf(parts[block].at[j][half][c], weights.of_half[half] * tokens[j].at[c], sum);
      }
    }
  }
};

}  // namespace

void LaunchFp8Products(const Pass& pass, const ProductList& list, Chain& chain) {
  LaunchProducts<Fp8Format>(pass, list, chain);
}

}  // namespace expertd::gpu
