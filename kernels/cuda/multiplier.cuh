// One warpgroup's work on an item, with weights as the product's 64-row operand and tokens as its
// narrow one, so that a batch pads to 8 tokens.
#pragma once

#include "kernels/cuda/epilogue.cuh"

namespace expertd::gpu {

// `Weights` supplies `kFormat`, the compute type `Element` and the main loop `Accumulate`. If it
// reads squeezed matrices, it names the format `Unsqueezed` for the others.
template <typename Weights, Tile kTile>
class BlockMultiplier {
  static constexpr bool kFp8 = StoresFp8(Weights::kFormat, kTile);
  using Finisher = Epilogue<typename Weights::Element, kTile>;
  static_assert(Finisher::kBlocks == 1 || Finisher::kBlocks == 2, "a pair, or half of one");

 public:
  struct Shared {
    std::conditional_t<kFp8, WarpMaxima<kTile>, char> maxima[2];
  };

  EXPERTD_INLINE explicit BlockMultiplier(Shared& shared)
      : shared_(shared),
        first_block_(Uniform(threadIdx.x / kWarpgroupSize - 1) * Finisher::kBlocks) {}

  // `weight_of_row` may be null.
  template <typename Reader>
  EXPERTD_INLINE void Run(Reader& ring, const ProductWork& work, const Item& item,
                          const Activation& activation, const float* weight_of_row,
                          const int* token_of_row) {
    typename Finisher::Sums sums;
    Finisher epilogue(work, item, first_block_, sums);
    if (!kFp8 && !epilogue.has_outputs()) return ring.Skip(work.shape.steps);
    epilogue.Prefetch();
    if constexpr (std::is_same_v<typename Weights::Element, __half>) {
      epilogue.LoadRowScales(token_of_row);
    }
    const auto accumulate = [&]<typename Loop>(Loop) EXPERTD_INLINE_LAMBDA {
      Accumulate<Loop, 8, kTile.tokens>(ring, epilogue.rows(), work.shape.steps, sums);
    };
    if constexpr (requires { typename Weights::Unsqueezed; }) {
      const bool squeezed = Uniform(item.pair_bytes) < PairBytes(Weights::kFormat);
      squeezed ? accumulate(Weights()) : accumulate(typename Weights::Unsqueezed());
    } else {
      accumulate(Weights());
    }
    if (epilogue.has_outputs()) epilogue.Finish(activation, weight_of_row);
    if (kFp8 && work.activated) {
      if constexpr (kFp8) epilogue.QuantizeAndStore(shared_.maxima[turn_ ^= 1]);
    } else if (epilogue.has_outputs()) {
      epilogue.Store();
    }
  }

 private:
  // The main loop, at the narrowest width from kLeast to kMost that holds `rows`.
  template <typename Loop, int kLeast, int kMost, typename Reader>
  EXPERTD_INLINE void Accumulate(Reader& ring, int rows, int steps, Finisher::Sums& sums) const {
    if constexpr (kLeast < kMost) {
      constexpr int kMiddle = (kLeast + kMost) / 16 * 8;
      if (rows <= kMiddle) return Accumulate<Loop, kLeast, kMiddle>(ring, rows, steps, sums);
      return Accumulate<Loop, kMiddle + 8, kMost>(ring, rows, steps, sums);
    } else {
      Loop::template Accumulate<kMost>(ring, steps, first_block_, sums);
      Clear<kMost>(sums);  // So that the main loop may use their registers.
    }
  }

  Shared& shared_;
  int first_block_;
  int turn_ = 0;
};

}  // namespace expertd::gpu
