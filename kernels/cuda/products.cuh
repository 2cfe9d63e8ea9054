// The matrix products of a layer, such as gate and up and then down, in one persistent kernel.
//
// Weights are the product's 64-row operand and tokens its narrow one, so a batch pads to 8 tokens.
// Every sum walks its steps in order on one accumulator, whatever the tile or its width: that is
// what gives a token the same bits in any batch.
//
// A block has four roles, joined by a ring of items and a ring of stages:
//   the scheduler   draws tickets, and fetches weights with bulk copies;
//   the gatherers   fetch the tokens' rows, once the up items that make them have finished;
//   the multipliers (several warpgroups) run the product and store its results;
//   the announcer   tells other blocks that an up item is stored, sparing multipliers the fence.
// Weights never wait for activations, so a down item's weights arrive while its inputs are made.
//
// A weight format supplies `kFormat`, the compute type `Element` and the main loop `Accumulate`:
// see plain_format.cuh.
#pragma once

#include "kernels/cuda/epilogue.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/stage_ring.cuh"
#include "kernels/cuda/work_items.cuh"

namespace expertd::gpu {

template <typename Weights, Tile kTile>
struct ProductBlock {
  static constexpr bool kFp8 = IsFp8(Weights::kFormat);
  static constexpr int kPairBytes = 2 * BlockBytes(Weights::kFormat);
  static constexpr int kMultiplierWarps = 4 * kTile.groups;
  static constexpr int kThreads = (1 + kTile.groups) * kWarpgroupSize;
  static constexpr int kGatherers = 2 * kWarpSize;
  static constexpr int kItems = 4;
  using Ring = StageRing<Weights::kFormat, kTile>;
  using Finisher = Epilogue<typename Weights::Element, kTile>;
  static_assert(Finisher::kBlocks == 1 || Finisher::kBlocks == 2,
                "a group has a pair, or half of one");
  static_assert(kTile.tokens >= kFewestTileTokens);

  Ring ring;
  Item items[kItems];
  Barrier item_posted[kItems];
  Barrier item_stored[kItems];
  Barrier item_free[kItems];
  std::conditional_t<kFp8, WarpMaxima<kTile>, char> maxima[2];

  // By one warp.
  EXPERTD_INLINE void InitBarriers() {
    static_assert(Ring::kStages <= kWarpSize);
    const int i = threadIdx.x;
    if (i < Ring::kStages) {
      ring.full[i].Init(1 + kGatherers);
      ring.free[i].Init(kMultiplierWarps);
    }
    if (i < kItems) {
      item_posted[i].Init(1);
      item_stored[i].Init(kMultiplierWarps);
      item_free[i].Init(1);
    }
    FenceAsyncProxy();
  }

  // One thread.
  EXPERTD_INLINE void Schedule(const ProductList& list) {
    ItemFinder<kTile> finder(list);
    Cursor<Ring::kStages> stage;
    for (Cursor<kItems> slot;; slot.Advance()) {
      const Item item = finder.Find(atomicAdd(list.next_ticket, 1));
      item_free[slot.index].Wait(slot.parity ^ 1);
      items[slot.index] = item;
      item_posted[slot.index].Arrive();
      if (item.matrix == nullptr) return;

      const PackedShape& shape = list.products[item.product].shape;
      const int steps = shape.steps;
      const auto* scales = reinterpret_cast<const StepScales*>(item.matrix + shape.scales_offset);
      const std::uint64_t policy = CachePolicy(item.sole_reader);
      for (int step = 0; step < steps; ++step, stage.Advance()) {
        Barrier& full = ring.full[stage.index];
        ring.free[stage.index].Wait(stage.parity ^ 1);
        full.ArriveExpecting(item.pairs * (kPairBytes + (kFp8 ? sizeof(StepScales) : 0)));
#pragma unroll
        for (int p = 0; p < kTile.pairs; ++p) {
          if (p == item.pairs) break;
          const std::int64_t index = (item.first_pair + p) * steps + step;
          CopyBulk(ring.stages[stage.index].weights[2 * p], item.matrix + index * kPairBytes,
                   kPairBytes, full, policy);
          if constexpr (kFp8) {
            CopyBulk(&ring.scales[stage.index].weights[p], scales + index, sizeof(StepScales), full,
                     CachePolicy(false));
          }
        }
      }
    }
  }

  // Calls `visit` with each item that the scheduler posts, its product, and its place in the ring.
  template <typename Visitor>
  EXPERTD_INLINE void ForEachItem(const ProductList& list, const Visitor& visit) {
    AwaitPreviousKernel();
    ReleaseNextKernel();  // Only now, so that the next kernel may read the plan at once.
    for (Cursor<kItems> slot;; slot.Advance()) {
      item_posted[slot.index].Wait(slot.parity);
      const Item& item = items[slot.index];
      if (item.matrix == nullptr) return;
      visit(item, list.products[item.product], slot);
    }
  }

  // One thread.
  EXPERTD_INLINE void Announce(const ProductList& list) {
    ForEachItem(list, [&](const Item& item, const ProductWork& work, Cursor<kItems> slot) {
      item_stored[slot.index].Wait(slot.parity);
      if (work.activated) IncrementRelease(&work.progress[item.tile]);
      item_free[slot.index].Arrive();
    });
  }

  // Those items have lower tickets, so running blocks hold them. The bound turns a bug into an
  // error.
  EXPERTD_INLINE static void AwaitUpItems(const ProductWork& work, int tile) {
    constexpr int kMostPolls = 1 << 26;
    const int needed = CeilDiv(work.awaited_pairs, kTile.pairs);
    for (int polls = 0; LoadAcquire(&work.progress[tile]) < needed; ++polls) {
      if (polls == kMostPolls) __trap();
    }
  }

  // Eight threads to a row. Rows past the item's end keep stale bytes, whose sums are never stored.
  EXPERTD_INLINE void Gather(const ProductList& list) {
    constexpr int kRowsAtOnce = kGatherers / 8;
    constexpr int kTurns = kTile.tokens / kRowsAtOnce;
    constexpr int kScaleTurns = CeilDiv(kTile.tokens, kGatherers);
    static_assert(kRowsAtOnce % 8 == 0, "a thread's rows share one swizzle");
    const int thread = threadIdx.x % kGatherers;
    const int own_row = thread / 8;
    const int chunk = thread % 8;
    Cursor<Ring::kStages> stage;
    ForEachItem(list, [&](const Item& item, const ProductWork& work, Cursor<kItems>) {
      const int rows = item.rows;
      const auto source_of = [&](int row) {
        row = item.first_row + min(row, rows - 1);
        return work.token_of_row == nullptr ? row : work.token_of_row[row];
      };
      const int steps = work.shape.steps;
      std::uint32_t sources[kTurns];
      std::uint32_t first_scales[kScaleTurns];
#pragma unroll
      for (int i = 0; i < kTurns; ++i) sources[i] = source_of(own_row + i * kRowsAtOnce);
#pragma unroll
      for (int i = 0; kFp8 && i < kScaleTurns; ++i) {
        first_scales[i] = source_of(thread + i * kGatherers) * steps;
      }
      if (work.awaited_pairs > 0) AwaitUpItems(work, item.tile);

      const std::uint32_t row_bytes = work.input.row_bytes();
      const std::byte* column = work.input.data + chunk * 16;
      const float* scales = work.input.scales;
      for (int step = 0; step < steps; ++step, stage.Advance(), column += kStepBytes) {
        ring.free[stage.index].Wait(stage.parity ^ 1);
        const std::uint32_t target =
            SharedAddress(ring.stages[stage.index].tokens) + SwizzledOffset(own_row, chunk);
#pragma unroll
        for (int i = 0; i < kTurns; ++i) {
          if (own_row + i * kRowsAtOnce >= rows) break;
          CopyAsync16(target + i * kRowsAtOnce * kStepBytes,
                      column + std::uint64_t{sources[i]} * row_bytes);
        }
#pragma unroll
        for (int i = 0; kFp8 && i < kScaleTurns; ++i) {
          const int row = thread + i * kGatherers;
          if (row < rows)
            CopyAsync4(&ring.scales[stage.index].tokens[row], scales + first_scales[i] + step);
        }
        ring.full[stage.index].ArriveAfterCopies();
      }
    });
    AwaitAsyncCopies();
  }

  // The main loop, at the narrowest width from kLeast to kMost that holds `rows`.
  template <int kLeast, int kMost>
  EXPERTD_INLINE static void Accumulate(typename Ring::Reader& reader, int rows, int steps,
                                        int first_block, typename Finisher::Sums& sums) {
    if constexpr (kLeast < kMost) {
      constexpr int kMiddle = (kLeast + kMost) / 16 * 8;
      if (rows <= kMiddle)
        return Accumulate<kLeast, kMiddle>(reader, rows, steps, first_block, sums);
      return Accumulate<kMiddle + 8, kMost>(reader, rows, steps, first_block, sums);
    } else {
      Weights::template Accumulate<kMost>(reader, steps, first_block, sums);
      Clear<kMost>(sums);  // So that the main loop may use their registers.
    }
  }

  EXPERTD_INLINE void Multiply(const ProductList& list) {
    // The shuffle tells the compiler that this is the same across the warp.
    const int group = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroupSize - 1, 0);
    const int first_block = group * Finisher::kBlocks;
    typename Ring::Reader reader(ring);
    int turn = 0;
    ForEachItem(list, [&](const Item& item, const ProductWork& work,
                          Cursor<kItems> slot) EXPERTD_INLINE_LAMBDA {
      Finisher::Prefetch(work, item);
      typename Finisher::Sums sums;
      Accumulate<8, kTile.tokens>(reader, item.rows, work.shape.steps, first_block, sums);
#pragma unroll
      for (Accumulator& block : sums) PinAccumulator(block);

      Finisher epilogue(work, item, first_block, sums);
      if (epilogue.has_outputs()) epilogue.Finish(list.activation);
      if (kFp8 && work.activated) {
        if constexpr (kFp8) epilogue.QuantizeAndStore(maxima[turn ^= 1]);
      } else if (epilogue.has_outputs()) {
        epilogue.Store();
      }
      item_stored[slot.index].ArriveAsWarp();
    });
  }
};

template <typename Weights, bool kWide>
using BlockFor = ProductBlock<Weights, TileOf(Weights::kFormat, kWide)>;

template <typename Weights, bool kWide>
__global__ void __launch_bounds__(BlockFor<Weights, kWide>::kThreads, 1)
    ProductKernel(const __grid_constant__ ProductList list) {
  using Block = BlockFor<Weights, kWide>;
  extern __shared__ __align__(1024) std::byte shared_memory[];
  Block& block = *reinterpret_cast<Block*>(shared_memory);
  if (threadIdx.x < kWarpSize) block.InitBarriers();
  __syncthreads();

  // Wide tiles' multipliers borrow registers. FP8's gatherers have fewer rows, and can lend more.
  if (threadIdx.x >= kWarpgroupSize) {
    if constexpr (kWide) GrowRegisters<Block::kFp8 ? 224 : 216>();
    block.Multiply(list);
  } else {
    if constexpr (kWide) ShrinkRegisters<Block::kFp8 ? 56 : 72>();
    if (threadIdx.x == 0) {
      block.Schedule(list);
    } else if (threadIdx.x == kWarpSize) {
      block.Announce(list);
    } else if (threadIdx.x >= kWarpgroupSize - Block::kGatherers) {
      block.Gather(list);
    }
  }
}

template <typename Weights, bool kWide>
void LaunchTile(const ProductList& list, Chain& chain) {
  using Block = BlockFor<Weights, kWide>;
  static_assert(sizeof(Block) <= 227 * 1024);
  static const cudaError_t configured = cudaFuncSetAttribute(
      ProductKernel<Weights, kWide>, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Block));
  if (configured != cudaSuccess) chain.error = configured;
  const LaunchShape shape = {dim3(chain.sm_count), Block::kThreads, sizeof(Block)};
  Launch(ProductKernel<Weights, kWide>, shape, chain, list);
}

template <typename Weights>
void LaunchProducts(const ProductList& list, Chain& chain) {
  (list.wide ? LaunchTile<Weights, true> : LaunchTile<Weights, false>)(list, chain);
}

}  // namespace expertd::gpu
