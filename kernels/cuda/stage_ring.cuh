// The ring of shared-memory stages through which a block's operands pass, one step to a stage.
#pragma once

#include <cstddef>

#include "kernels/cuda/layout.h"
#include "kernels/cuda/tiles.h"
#include "kernels/cuda/wgmma.cuh"

namespace expertd::gpu {

// A position in a ring of buffers, and the parity of the lap.
struct Cursor {
  __device__ void Advance(int size) {
    if (++index == size) index = 0, parity ^= 1;
  }

  int index = 0;
  int parity = 0;
};

// Where threads read a stage themselves, and not only through products, each of them frees it.
template <Format kFormat, bool kThreadsRead, Tile kTile, int kBytes>
struct StageRing {
  // The swizzle repeats every 1024 bytes.
  struct alignas(1024) Stage {
    std::byte tokens[kTile.tokens][kStepBytes];
    std::byte weights[2 * kTile.pairs][BlockBytes(kFormat)];
  };
  // Used by FP8 alone.
  struct Scales {
    StepScales weights[kTile.pairs];
    float tokens[HasFp8Activations(kFormat) ? kTile.tokens : 1];
  };
  static constexpr int kStages = kBytes / (sizeof(Stage) + sizeof(Scales));
  static constexpr int kFreers = kTile.groups * (kThreadsRead ? kWarpgroupSize : 4);

  // A multiplier's view: it takes the stages in order, and frees them in order.
  class Reader {
   public:
    __device__ explicit Reader(StageRing& ring) : ring_(ring) {}

    // For warpgroup products, which need a fence that ordinary loads do not.
    __device__ const Stage& Take() {
      const Stage& stage = TakeForLoads();
      FenceAsyncProxy();
      return stage;
    }

    __device__ const Stage& TakeForLoads() {
      previous_ = latest_;
      latest_ = next_.index;
      ring_.full[latest_].Wait(next_.parity);
      next_.Advance(kStages);
      return ring_.stages[latest_];
    }

    __device__ void Skip(int stages) {
      for (; stages > 0; --stages) {
        if constexpr (kStages > 8) ring_.full[next_.index].WaitAsleep(next_.parity);
        TakeForLoads(), FreeLatest();
      }
    }

    __device__ const Scales& scales() const { return ring_.scales[latest_]; }
    __device__ void FreePrevious() { Free(previous_); }
    __device__ void FreeLatest() { Free(latest_); }

   private:
    __device__ void Free(int stage) {
      kThreadsRead ? ring_.free[stage].Arrive() : ring_.free[stage].ArriveAsWarp();
    }

    StageRing& ring_;
    Cursor next_;
    int latest_ = 0;
    int previous_ = 0;
  };

  Stage stages[kStages];
  Scales scales[kStages];
  Barrier full[kStages];
  Barrier free[kStages];
  Barrier free_in_twin[kStages];
};

}  // namespace expertd::gpu
