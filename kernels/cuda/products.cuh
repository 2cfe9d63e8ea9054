// The matrix products of a layer, such as gate and up and then down, in one persistent kernel.
//
// Every sum walks its steps in order on one accumulator, whatever the tile or its width: that is
// what gives a token the same bits in any batch.
//
// A block has four roles, joined by a ring of items and a ring of stages:
//   the loader      fetches weights with bulk copies;
//   the gatherers   fetch the tokens' rows, once the up items that make them have finished;
//   the multipliers (several warpgroups) run the product and store its results;
//   the announcer   tells other blocks that an up item is stored, sparing multipliers the fence.
// The loader or the announcer also draws the items.
// Weights never wait for activations, so a down item's weights arrive while its inputs are made.
//
// A weight format supplies `kFormat`, `kThreadsRead` and a `Multiplier`: see plain_format.cuh.
#pragma once

#include "kernels/cuda/block_plan.cuh"
#include "kernels/cuda/gatherers.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/stage_ring.cuh"
#include "kernels/cuda/work_items.cuh"

namespace expertd::gpu {

template <typename Weights, Regime kRegime>
struct ProductBlock {
  static constexpr Tile kTile = TileOf(Weights::kFormat, kRegime);
  static constexpr bool kFew = kRegime == Regime::kFew;
  static constexpr bool kWide = kRegime >= Regime::kWide;
  static constexpr bool kFp8 = HasFp8Activations(Weights::kFormat);
  static constexpr int kMultipliers = kTile.groups * kWarpgroupSize;
  static constexpr int kThreads = (1 + kTile.groups) * kWarpgroupSize;
  using Gatherer =
      std::conditional_t<kFp8 && !StoresFp8(Weights::kFormat, kTile), QuantizingGatherer<kTile>,
                         CopyingGatherer<Weights::kFormat, kTile>>;
  using OwnPlan = std::conditional_t<kFew, BlockPlan, char>;
  // It leaves room on the SM for finalize to start. For few tokens, more reads in flight would only
  // delay the ones that are waited for.
  static constexpr int kRingBytes =
      (kFew ? 160 : 222) * 1024 - sizeof(OwnPlan) - sizeof(typename Gatherer::Shared);
  using Ring = StageRing<Weights::kFormat, Weights::kThreadsRead, kTile, kRingBytes>;
  static constexpr int kItems = 4;
  using Multiplier = Weights::template Multiplier<kTile>;
  static_assert(kTile.tokens >= kFewTokens);
  static_assert(kTile.cluster == 1 || kTile.cluster == kTile.pairs, "each block fetches a pair");

  Ring ring;
  Item items[kItems];
  int tickets[kItems];
  Barrier ticket_sent[kItems];
  Barrier item_posted[kItems];
  Barrier item_stored[kItems];
  Barrier item_free[kItems];
  Multiplier::Shared multipliers_shared;
  Gatherer::Shared gatherers_shared;
  OwnPlan own_plan;
  Barrier planned;

  EXPERTD_INLINE PlanView PlanOf(const Pass& pass) const {
    const auto view = [](const auto& plan, const int* num_tiles) {
      return PlanView{plan.tiles, num_tiles, plan.token_of_row, plan.weight_of_row};
    };
    if constexpr (kFew) {
      return view(own_plan, &own_plan.num_tiles);
    } else {
      return view(pass.plan, pass.plan.num_tiles);
    }
  }

  // By one warp.
  EXPERTD_INLINE void InitBarriers() {
    static_assert(Ring::kStages <= kWarpSize);
    const int i = threadIdx.x;
    if (i < Ring::kStages) {
      ring.full[i].Init(1 + Gatherer::kArrivals);
      ring.free[i].Init(Ring::kFreers);
      if (kTile.cluster > 1) ring.free_in_twin[i].Init(1);
    }
    if (i < kItems) {
      item_posted[i].Init(1);
      item_stored[i].Init(kMultipliers);
      item_free[i].Init(2 + kGatherers + kMultipliers);
      ticket_sent[i].Init(1);
    }
    if (i == 0) planned.Init(kMultipliers);
    FenceAsyncProxy();
  }

  // Draws tickets and posts their items, for one thread.
  class Dealer {
   public:
    EXPERTD_INLINE Dealer(ProductBlock& block, const Pass& pass, const ProductList& list)
        : block_(block), list_(list), finder_(list, pass.tokens, block.PlanOf(pass)) {}

    EXPERTD_INLINE void PostNext() {
      if (ended_) return;
      const auto await_plan = [&] { kFew ? block_.planned.Wait(0) : AwaitPreviousKernel(); };
      const Item item = finder_.has_its_share() ? Item{} : finder_.Find(DrawTicket(), await_plan);
      block_.item_free[slot_.index].Wait(slot_.parity ^ 1);
      block_.items[slot_.index] = item;
      block_.item_posted[slot_.index].Arrive();
      slot_.Advance(kItems);
      ended_ = item.matrix == nullptr;
    }

   private:
    // A cluster's first block draws for both.
    EXPERTD_INLINE int DrawTicket() {
      if (kTile.cluster == 1) return atomicAdd(list_.next_ticket, 1);
      Barrier& sent = block_.ticket_sent[slot_.index];
      int& place = block_.tickets[slot_.index];
      if (ClusterRank() == 0) {
        const int ticket = atomicAdd(list_.next_ticket, 1);
        sent.Send(1, &place, ticket);
        return ticket;
      }
      sent.ArriveExpecting(sizeof place);
      sent.Wait(slot_.parity);
      return place;
    }

    ProductBlock& block_;
    const ProductList& list_;
    ItemFinder<kTile> finder_;
    Cursor slot_;
    bool ended_ = false;
  };

  // One thread. A deep ring hides the time to find an item, and drawing late balances the blocks.
  EXPERTD_INLINE void Load(const Pass& pass, const ProductList& list) {
    Dealer dealer(*this, pass, list);
    Cursor stage;
    for (Cursor slot;; slot.Advance(kItems)) {
      kWide ? item_posted[slot.index].Wait(slot.parity) : dealer.PostNext();
      const Item item = items[slot.index];
      item_free[slot.index].Arrive();
      if (item.matrix == nullptr) return;
      const PackedShape& shape = list.products[item.product].shape;
      const int steps = shape.steps;
      const std::int64_t first = item.first_pair * steps;
      const std::byte* weights = item.matrix + shape.pairs_offset + first * item.pair_bytes;
      const auto* scales =
          reinterpret_cast<const StepScales*>(item.matrix + shape.scales_offset) + first;
      const std::uint64_t policy = CachePolicy(item.sole_reader);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, weights += item.pair_bytes, ++scales) {
        Barrier& full = ring.full[stage.index];
        ring.free[stage.index].Wait(stage.parity ^ 1);
        full.ArriveExpecting(item.pairs * (item.pair_bytes + (kFp8 ? sizeof(StepScales) : 0)));
        // Only now, so that the twin's bytes never arrive before they are expected.
        if (kTile.cluster > 1) ring.free_in_twin[stage.index].MeetTwin(stage.parity);
#pragma unroll
        for (int p = 0; p < kTile.pairs; ++p) {
          if (p > 0 && p == item.pairs) break;
          if (kTile.cluster > 1 && p != ClusterRank()) continue;
          CopyBulk<kTile.cluster>(ring.stages[stage.index].weights[2 * p],
                                  weights + p * steps * item.pair_bytes, item.pair_bytes, full,
                                  policy);
          if constexpr (kFp8) {
            CopyBulk<kTile.cluster>(&ring.scales[stage.index].weights[p], scales + p * steps,
                                    sizeof(StepScales), full, CachePolicy(false));
          }
        }
        stage.Advance(Ring::kStages);
      }
    }
  }

  // Calls `visit` with each item that is posted, its product, and its place in the ring.
  template <bool kWholeWarp = true, typename Visitor>
  EXPERTD_INLINE void ForEachItem(const ProductList& list, const Visitor& visit) {
    AwaitPreviousKernel();
    for (Cursor slot;; slot.Advance(kItems)) {
      item_posted[slot.index].Wait(slot.parity);
      const Item& item = items[slot.index];
      const int product = item.matrix == nullptr ? -1 : item.product;
      const int uniform_product = kWholeWarp ? Uniform(product) : product;
      if (uniform_product < 0) return;
      if (kFew && list.products[uniform_product].routed) planned.Wait(0);
      visit(item, list.products[uniform_product], slot);
      item_free[slot.index].Arrive();
    }
  }

  // One thread. Wide tiles' rings are shallow, so it keeps an item posted beyond the running one.
  EXPERTD_INLINE void Announce(const Pass& pass, const ProductList& list) {
    Dealer dealer(*this, pass, list);
#pragma unroll 1
    for (int i = 0; kWide && i < 2; ++i) dealer.PostNext();
    ForEachItem<false>(list, [&](const Item& item, const ProductWork& work, Cursor slot) {
      Barrier& stored = item_stored[slot.index];
      kFew&& work.activated ? stored.Wait(slot.parity) : stored.WaitAsleep(slot.parity);
      if (work.activated) AddRelease(&work.progress[item.tile], item.pairs);
      if (kWide) dealer.PostNext();
    });
  }

  EXPERTD_INLINE void Gather(const Pass& pass, const ProductList& list) {
    Gatherer gatherer(pass, gatherers_shared);
    ForEachItem(list, [&](const Item& item, const ProductWork& work, Cursor) {
      gatherer.Run(ring, work, item, ItemRows(work, item, PlanOf(pass).token_of_row));
    });
    CommitAsyncCopies();
    AwaitAsyncCopies<0>();
  }

  EXPERTD_INLINE void MakePlan(const Pass& pass) {
    own_plan.template Make<kMultipliers>(pass, threadIdx.x - kWarpgroupSize);
    planned.Arrive();
    if (BlockPlan::Reports()) __threadfence(), SyncSome<kMultipliers>();
  }

  EXPERTD_INLINE void Multiply(const Pass& pass, const ProductList& list) {
    if constexpr (kFew) {
      if (list.routed) MakePlan(pass);
    }
    AwaitPreviousKernel();
    ReleaseNextKernel();  // Only now, so that the next kernel may read the plan at once.
    typename Ring::Reader reader(ring);
    Multiplier multiplier(multipliers_shared);
    ForEachItem(list, [&](const Item& item, const ProductWork& work,
                          Cursor slot) EXPERTD_INLINE_LAMBDA {
      const bool weighted = work.routed && work.activated && pass.spec.weight_on_input;
      multiplier.Run(reader, work, item, pass.spec.activation,
                     weighted ? PlanOf(pass).weight_of_row : nullptr, PlanOf(pass).token_of_row);
      item_stored[slot.index].Arrive();
    });
  }
};

template <typename Weights, Regime kRegime>
__global__ void __launch_bounds__(ProductBlock<Weights, kRegime>::kThreads, 1)
    ProductKernel(const __grid_constant__ Pass pass, const __grid_constant__ ProductList list) {
  using Block = ProductBlock<Weights, kRegime>;
  extern __shared__ __align__(1024) std::byte shared_memory[];
  // Hiding the address keeps the compiler from working it out again in every step.
  Block& block =
      *static_cast<Block*>(__cvta_shared_to_generic(Uniform(SharedAddress(shared_memory))));
  const int warp = Uniform(threadIdx.x / kWarpSize);
  if (warp == 0) block.InitBarriers();
  __syncthreads();
  if (Block::kTile.cluster > 1) SyncCluster();
  if (!Block::kWide && warp == 1) PrefetchMatrixTables(pass, list);
  if (kRegime == Regime::kNarrow && warp == 2) PrefetchFirstWeights(pass, list);

  // Wide tiles' multipliers borrow registers.
  if (warp >= 4) {
    if constexpr (Block::kWide) GrowRegisters<224>();
    block.Multiply(pass, list);
  } else {
    if constexpr (Block::kWide) ShrinkRegisters<56>();
    if (warp >= 4 - kGatherers / kWarpSize) {
      block.Gather(pass, list);
    } else if (warp == 0) {
      if (ElectOne()) block.Load(pass, list);
    } else if (threadIdx.x == kWarpSize) {
      block.Announce(pass, list);
    }
  }
}

template <typename Weights, Regime kRegime>
void LaunchTile(const Pass& pass, const ProductList& list, Chain& chain) {
  using Block = ProductBlock<Weights, kRegime>;
  constexpr int kCluster = Block::kTile.cluster;
  AllowSharedMemory<ProductKernel<Weights, kRegime>, sizeof(Block)>(chain);
  const LaunchShape shape = {dim3(chain.sm_count / kCluster * kCluster), Block::kThreads,
                             sizeof(Block), kCluster};
  Launch(ProductKernel<Weights, kRegime>, shape, chain, pass, list);
}

template <typename Weights>
void LaunchProducts(const Pass& pass, const ProductList& list, Chain& chain) {
  constexpr std::array kLaunchers = {
      LaunchTile<Weights, Regime::kFew>, LaunchTile<Weights, Regime::kNarrow>,
      LaunchTile<Weights, Regime::kWide>, LaunchTile<Weights, Regime::kTwin>};
  kLaunchers.at(static_cast<int>(list.regime))(pass, list, chain);
}

}  // namespace expertd::gpu
