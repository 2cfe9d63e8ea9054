// The GEMMs of a layer, such as gate and up and then down, in one persistent kernel.
//
// Every sum walks its k-tiles in order on one accumulator, whatever the tile's shape. That is what
// gives a token the same bits in any batch.
//
// A CTA's warps are specialised. A queue of work tiles and a ring of stages join them:
//   warp 0        the TMA producer, one thread, loads weights;
//   warp 1        the signaller, one thread, tells other CTAs that an up tile is stored;
//   warps 2, 3    the gatherers load activations, once the up tiles that make them are stored;
//   the rest      the consumers, by warpgroups, run the main loop and the epilogue.
// The TMA producer or, with wide tiles, the signaller also runs the tile scheduler.
//
// `Weights` is one of the mainloop_*.cuh, with kTiles added. It has:
//   Input               the element type in which the MMAs take activations;
//   kSubtileBytes       a subtile's room in a stage;
//   kThreadsReadStage   whether consumer threads load from a stage, or only wgmma does;
//   Accumulate<width>   the main loop over one work tile's k-tiles;
//   Unsqueezed          only if it squeezes: the main loop for matrices left as they were;
//   ConsumerFor         the class that calls it;
//   kTiles              its TileShapes.
#pragma once

#include "kernels/cuda/arch/sm80/async_copy.cuh"
#include "kernels/cuda/arch/sm90/budgets.h"
#include "kernels/cuda/arch/sm90/cluster.cuh"
#include "kernels/cuda/arch/sm90/dependent_launch.cuh"
#include "kernels/cuda/arch/sm90/mbarrier.cuh"
#include "kernels/cuda/arch/sm90/tma.cuh"
#include "kernels/cuda/arch/sm90/warp_roles.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/gemm/epilogue.cuh"
#include "kernels/cuda/gemm/gatherers.cuh"
#include "kernels/cuda/gemm/tile_scheduler.cuh"
#include "kernels/cuda/gemm/tma_producer.cuh"
#include "kernels/cuda/routing/cta_plan.cuh"

namespace expertd::gpu {

inline constexpr int kTmaWarp = 0;
inline constexpr int kSignalWarp = 1;
inline constexpr int kFirstGatherWarp = kWarpsPerWarpgroup - kGatherWarps;
inline constexpr int kFirstConsumerWarp = kWarpsPerWarpgroup;

// A CTA's shared memory, and what each role does with it.
template <typename Weights, Regime kRegime>
struct GemmCta {
  static constexpr TileShape kTile = Weights::kTiles[kRegime];
  static constexpr bool kFew = kRegime == Regime::kFew;
  static constexpr bool kWide = kRegime >= Regime::kWide;
  static constexpr int kConsumerThreads = kTile.consumers * kWarpgroupSize;
  static constexpr int kThreads = kWarpgroupSize + kConsumerThreads;
  static_assert(kTile.tokens >= kFewTokens, "the plan has room for no smaller token tiles");
  static_assert(!kFew || kTile.tokens == kFewTokens, "CtaPlan cuts token tiles of this size");
  static_assert(!kWide || kWarpgroupSize * kWideProducerRegisters +
                                  kConsumerThreads * kWideConsumerRegisters <=
                              kRegistersPerSm,
                "the consumers can take only the registers that the producers give up");

  using Gatherer =
      std::conditional_t<kHasFp8Input<Weights> && !StoresFp8(kTile), QuantizingGatherer<kTile>,
                         CopyingGatherer<typename Weights::Input, kTile>>;
  using TileConsumer = Weights::template ConsumerFor<Weights, kTile>;
  using Scheduler = TileScheduler<kTile, /*kOwnPlan=*/kFew>;
  using OwnPlan = std::conditional_t<kFew, CtaPlan, char>;
  static constexpr int kRingBytes = (kFew ? kFewGemmSharedBytes : kGemmSharedBytes) -
                                    sizeof(OwnPlan) - sizeof(typename Gatherer::Shared);
  using Ring = StageRing<Weights, kTile, kRingBytes>;

  Ring ring;
  WorkQueue queue;
  TileConsumer::Shared consumers_shared;
  Gatherer::Shared gatherers_shared;
  OwnPlan own_plan;
  Mbarrier planned;

  // By warp 0.
  EXPERTD_INLINE void InitBarriers() {
    static_assert(Ring::kStages <= kWarpSize, "a lane sets up one stage");
    constexpr int kLoneThreads = 2;  // The TMA producer and the signaller.
    const int i = threadIdx.x;
    if (i < Ring::kStages) {
      ring.full[i].Init(TmaProducer<kTile>::kArrivals + Gatherer::kArrivals);
      ring.empty[i].Init(Ring::kReleases);
      if (kTile.cluster > 1) ring.empty_in_peer[i].Init(1);
    }
    if (i < WorkQueue::kSize) {
      queue.full[i].Init(1);
      queue.stored[i].Init(kConsumerThreads);
      queue.empty[i].Init(kLoneThreads + kGatherThreads + kConsumerThreads);
      queue.index_sent[i].Init(1);
    }
    if (i == 0) planned.Init(kConsumerThreads);
    FenceAsyncProxy();
  }

  // A deep ring hides the time to find a work tile, and drawing late balances the CTAs. So unless
  // tiles are wide, the producer schedules each one just as it needs it.
  EXPERTD_INLINE void RunTmaProducer(const BatchParams& params, const GemmList& list) {
    Scheduler scheduler(list, params.tokens, PlanOf(params), planned, queue);
    TmaProducer<kTile> producer;
    for (RingState at;; at.Advance(WorkQueue::kSize)) {
      if constexpr (kWide) {
        queue.full[at.index].Wait(at.parity);
      } else {
        scheduler.PostNext();
      }
      const WorkTile work = queue.work_tiles[at.index];
      queue.empty[at.index].Arrive();
      if (work.matrix == nullptr) return;
      producer.Run(ring, list.gemms[work.gemm].shape, work);
    }
  }

  // Its release makes the consumers' stores visible to the whole GPU, which spares them that fence.
  // Wide tiles' rings are shallow, so there it also keeps one work tile posted ahead.
  EXPERTD_INLINE void RunSignaller(const BatchParams& params, const GemmList& list) {
    Scheduler scheduler(list, params.tokens, PlanOf(params), planned, queue);
    if constexpr (kWide) {
      constexpr int kPostedTiles = 2;  // The one that runs, and the one ahead.
#pragma unroll 1
      for (int i = 0; i < kPostedTiles; ++i) scheduler.PostNext();
    }
    ForEachWorkTile</*kWholeWarp=*/false>(
        list, [&](const WorkTile& work, const GemmArgs& gemm, RingState at) {
          if (kFew && gemm.activated) {  // The down tiles are already waiting.
            queue.stored[at.index].Wait(at.parity);
          } else {
            queue.stored[at.index].WaitAsleep(at.parity);
          }
          if (gemm.activated) {
            ProgressCounter(gemm.progress[work.token_tile])
                .fetch_add(work.panels, cuda::memory_order_release);
          }
          if constexpr (kWide) scheduler.PostNext();
        });
  }

  EXPERTD_INLINE void RunGatherer(const BatchParams& params, const GemmList& list) {
    Gatherer gatherer(params, gatherers_shared);
    ForEachWorkTile(list, [&](const WorkTile& work, const GemmArgs& gemm, RingState) {
      gatherer.Run(ring, gemm, work, InputRows(gemm, work, PlanOf(params).token_of_row));
    });
    CommitAsyncCopies();
    AwaitAsyncCopies<0>();
  }

  EXPERTD_INLINE void RunConsumer(const BatchParams& params, const GemmList& list) {
    if constexpr (kFew) {
      if (list.routed) MakePlan(params);
    }
    AwaitPreviousKernel();
    ReleaseNextKernel();  // Only now that the plan is complete, since finalize reads it at once.
    typename Ring::Reader reader(ring);
    TileConsumer consumer(consumers_shared);
    ForEachWorkTile(list, [&](const WorkTile& work, const GemmArgs& gemm,
                              RingState at) EXPERTD_INLINE_LAMBDA {
      const PlanView plan = PlanOf(params);
      const bool weighted = gemm.gathers() && params.spec.weight_on_input;
      consumer.Run(reader, gemm, work,
                   {gemm.activation, weighted ? plan.weight_of_row : nullptr, plan.token_of_row});
      queue.stored[at.index].Arrive();
    });
  }

 private:
  EXPERTD_INLINE PlanView PlanOf(const BatchParams& params) const {
    const auto view = [](const auto& plan, const int* num_tiles) {
      return PlanView{plan.token_tiles, num_tiles, plan.token_of_row, plan.weight_of_row};
    };
    if constexpr (kFew) {
      return view(own_plan, &own_plan.num_tiles);
    } else {
      return view(params.plan, params.plan.num_tiles);
    }
  }

  EXPERTD_INLINE void MakePlan(const BatchParams& params) {
    own_plan.template Make<kConsumerThreads>(params, threadIdx.x - kWarpgroupSize);
    planned.Arrive();
    // What it wrote for finalize must be visible before that kernel is released.
    if (CtaPlan::Reports()) {
      __threadfence();
      SyncNamedBarrier<kConsumerThreads>();
    }
  }

  // Calls `visit` with each work tile that is posted, its GEMM, and its place in the queue.
  template <bool kWholeWarp = true, typename Visitor>
  EXPERTD_INLINE void ForEachWorkTile(const GemmList& list, const Visitor& visit) {
    AwaitPreviousKernel();
    for (RingState at;; at.Advance(WorkQueue::kSize)) {
      queue.full[at.index].Wait(at.parity);
      const WorkTile& work = queue.work_tiles[at.index];
      const int posted = work.matrix == nullptr ? -1 : work.gemm;
      const int index = kWholeWarp ? Uniform(posted) : posted;
      if (index < 0) return;
      if (kFew && list.gemms[index].routed) planned.Wait(0);
      visit(work, list.gemms[index], at);
      queue.empty[at.index].Arrive();
    }
  }
};

template <typename Weights, Regime kRegime>
__global__ void __launch_bounds__(GemmCta<Weights, kRegime>::kThreads, 1)
    GemmKernel(const __grid_constant__ BatchParams params, const __grid_constant__ GemmList list) {
  using Cta = GemmCta<Weights, kRegime>;
  extern __shared__ __align__(kSwizzleBytes) std::byte shared_memory[];
  // Passing the address through a shuffle keeps the compiler from recomputing it in every k-tile.
  Cta& cta = *static_cast<Cta*>(__cvta_shared_to_generic(Uniform(SharedAddress(shared_memory))));
  const int warp = Uniform(threadIdx.x / kWarpSize);
  if (warp == 0) cta.InitBarriers();
  __syncthreads();
  if (Cta::kTile.cluster > 1) SyncCluster();
  if (!Cta::kWide && warp == kSignalWarp) PrefetchMatrixTables(params, list);
  if (kRegime == Regime::kNarrow && warp == kFirstGatherWarp) PrefetchFirstWeights(params, list);

  if (warp >= kFirstConsumerWarp) {
    if constexpr (Cta::kWide) GrowRegisters<kWideConsumerRegisters>();
    cta.RunConsumer(params, list);
  } else {
    if constexpr (Cta::kWide) ShrinkRegisters<kWideProducerRegisters>();
    if (warp >= kFirstGatherWarp) {
      cta.RunGatherer(params, list);
    } else if (warp == kTmaWarp) {
      if (ElectOne()) cta.RunTmaProducer(params, list);
    } else if (threadIdx.x == kSignalWarp * kWarpSize) {
      cta.RunSignaller(params, list);
    }
  }
}

template <typename Weights, Regime kRegime>
void LaunchGemmsIn(const BatchParams& params, const GemmList& list, LaunchChain& chain) {
  using Cta = GemmCta<Weights, kRegime>;
  static_assert(sizeof(Cta) <= kMaxSharedBytes, "the ring leaves too little for the rest");
  constexpr int kCluster = Cta::kTile.cluster;
  AllowSharedMemory<GemmKernel<Weights, kRegime>, sizeof(Cta)>(chain);
  const dim3 one_cta_per_sm(chain.sm_count / kCluster * kCluster);
  Launch(GemmKernel<Weights, kRegime>, {one_cta_per_sm, Cta::kThreads, sizeof(Cta), kCluster},
         chain, params, list);
}

template <typename Weights>
void LaunchGemms(const BatchParams& params, const GemmList& list, LaunchChain& chain) {
  switch (list.regime) {
    case Regime::kFew:
      return LaunchGemmsIn<Weights, Regime::kFew>(params, list, chain);
    case Regime::kNarrow:
      return LaunchGemmsIn<Weights, Regime::kNarrow>(params, list, chain);
    case Regime::kWide:
      return LaunchGemmsIn<Weights, Regime::kWide>(params, list, chain);
    case Regime::kCluster:
      return LaunchGemmsIn<Weights, Regime::kCluster>(params, list, chain);
  }
}

}  // namespace expertd::gpu
