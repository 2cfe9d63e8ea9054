// MXFP4 weights, decoded into registers, with BF16 activations. Part of a step is decoded while
// the products of the part before it run.
#include "kernels/cuda/mxfp4_codes.cuh"
#include "kernels/cuda/products.cuh"

namespace expertd::gpu {
namespace {

struct Mxfp4Format {
  static constexpr Format kFormat = Format::kMxfp4;
  using Element = __nv_bfloat16;

  template <int kWidth, int kBlocks, typename Reader>
  EXPERTD_INLINE static void Accumulate(Reader& ring, int steps, int first_block,
                                        Accumulator (&sums)[kBlocks]) {
    using Words = Packet<std::uint32_t, kProductsPerStep>;
    constexpr int kAtOnce = kWidth <= 128 ? 2 : 1;  // As the registers allow.
    // For each width's loop, ptxas reserves throughout the kernel the operand registers that are
    // still being read when a step ends. Only narrow tiles can afford that.
    constexpr bool kOverlapSteps = kBlocks == 1;
    const int thread = threadIdx.x % kWarpgroupSize;
    __builtin_assume(steps > 0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const auto& stage = ring.Take();
      const std::uint64_t b = SwizzledOperand(stage.tokens);
      Words codes[kBlocks];
      std::uint32_t scales[kBlocks];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const std::byte* weights = stage.weights[first_block + block];
        codes[block] = reinterpret_cast<const Words*>(weights)[thread];
        scales[block] =
            reinterpret_cast<const std::uint32_t*>(weights + kMxfp4CodeBytes)[thread / 4];
      }
#pragma unroll
      for (int first = 0; first < kProductsPerStep; first += kAtOnce) {
        uint4 a[kAtOnce * kBlocks];
#pragma unroll
        for (int i = 0; i < kAtOnce * kBlocks; ++i) {
          const int block = i % kBlocks;
          const int k = first + i / kBlocks;
          a[i] = DecodeMxfp4(codes[block].at[k], UnpackMxfp4Scales(scales[block], k / 2));
        }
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

void LaunchMxfp4Products(const ProductList& list, Chain& chain) {
  LaunchProducts<Mxfp4Format>(list, chain);
}

}  // namespace expertd::gpu
