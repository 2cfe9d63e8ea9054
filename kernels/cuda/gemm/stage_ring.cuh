// The pipeline from producers to consumers: a ring of stages in shared memory, a k-tile in each.
#pragma once

#include <cuda_fp8.h>

#include <cstddef>
#include <type_traits>

#include "kernels/cuda/arch/sm90/mbarrier.cuh"
#include "kernels/cuda/arch/sm90/tma.cuh"
#include "kernels/cuda/gemm/gemm.h"
#include "kernels/cuda/gemm/work_tile.cuh"

namespace expertd::gpu {

template <typename Weights>
inline constexpr bool kHasFp8Input = std::is_same_v<typename Weights::Input, __nv_fp8_e4m3>;

// It has as many stages as fit in kBytes.
template <typename Weights, TileShape kTile, int kBytes>
struct StageRing {
  static constexpr bool kHasScales = kHasFp8Input<Weights>;

  struct alignas(kSwizzleBytes) Stage {
    std::byte tokens[kTile.tokens][kKTileBytes];
    std::byte subtiles[kSubtilesPerPanel * kTile.panels][Weights::kSubtileBytes];
  };
  struct Scales {
    TileScales weights[kTile.panels];
    float tokens[kHasScales ? kTile.tokens : 1];
  };
  static constexpr int kStages = kBytes / (sizeof(Stage) + sizeof(Scales));

  // A thread that reads a stage itself must release it itself. If only wgmma reads it, one arrival
  // for each warp will do.
  static constexpr int kReleases =
      kTile.consumers * (Weights::kThreadsReadStage ? kWarpgroupSize : kWarpsPerWarpgroup);

  // A consumer's view: it acquires the stages in order, and releases them in order.
  class Reader {
   public:
    __device__ explicit Reader(StageRing& ring) : ring_(ring) {}

    // For wgmma, which needs a fence that ordinary loads do not.
    __device__ const Stage& Acquire() {
      const Stage& stage = AcquireForLoads();
      FenceAsyncProxy();
      return stage;
    }

    __device__ const Stage& AcquireForLoads() {
      previous_ = latest_;
      latest_ = next_.index;
      ring_.full[latest_].Wait(next_.parity);
      next_.Advance(kStages);
      return ring_.stages[latest_];
    }

    // For a consumer that has no part in a work tile.
    __device__ void Skip(int stages) {
      constexpr bool kCanLag = kStages > 8;  // In a shallow ring, a sleeper would stall the others.
      for (; stages > 0; --stages) {
        if constexpr (kCanLag) ring_.full[next_.index].WaitAsleep(next_.parity);
        AcquireForLoads();
        ReleaseLatest();
      }
    }

    __device__ const Scales& scales() const { return ring_.scales[latest_]; }
    __device__ void ReleasePrevious() { Release(previous_); }
    __device__ void ReleaseLatest() { Release(latest_); }

   private:
    __device__ void Release(int stage) {
      if constexpr (Weights::kThreadsReadStage) {
        ring_.empty[stage].Arrive();
      } else {
        ring_.empty[stage].ArriveAsWarp();
      }
    }

    StageRing& ring_;
    RingState next_;
    int latest_ = 0;
    int previous_ = 0;
  };

  Stage stages[kStages];
  Scales scales[kStages];
  Mbarrier full[kStages];
  Mbarrier empty[kStages];
  Mbarrier empty_in_peer[kStages];  // In a cluster, a multicast needs the stage in both CTAs.
};

}  // namespace expertd::gpu
