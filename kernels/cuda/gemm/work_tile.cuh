// The GEMM kernel's unit of work, and the queue that hands it to a CTA's roles.
#pragma once

#include <cstddef>

#include "kernels/cuda/arch/sm90/mbarrier.cuh"
#include "kernels/cuda/routing/plan.h"

namespace expertd::gpu {

// One or two panels of one matrix against one token tile, over all the k-tiles.
struct WorkTile {
  const std::byte* matrix = nullptr;  // Null when there is no more work.
  int tile_bytes = 0;                 // Of one of that matrix's weight tiles.
  int gemm = 0;                       // In the GemmList.
  int first_panel = 0;
  int panels = 0;
  int token_tile = 0;
  int first_row = 0;
  int rows = 0;              // Can be 0 in a cluster's second CTA.
  bool sole_reader = false;  // Whether no other work tile reads these weights.
};

// The parts of a plan that the GEMM reads, in global or in shared memory.
struct PlanView {
  const ExpertRows* token_tiles;
  const int* num_tiles;
  const int* token_of_row;
  const float* weight_of_row;
};

// A position in a ring of buffers, and the parity of the lap, as an Mbarrier's waits take it.
struct RingState {
  __device__ void Advance(int size) {
    if (++index == size) {
      index = 0;
      parity ^= 1;
    }
  }

  int index = 0;
  int parity = 0;
};

// A ring in shared memory. The tile scheduler fills it, and every role goes through all of it.
struct WorkQueue {
  static constexpr int kSize = 4;

  __device__ void Post(RingState at, const WorkTile& work) {
    empty[at.index].Wait(at.parity ^ 1);
    work_tiles[at.index] = work;
    full[at.index].Arrive();
  }

  WorkTile work_tiles[kSize];
  Mbarrier full[kSize];
  Mbarrier stored[kSize];  // The consumers have written the tile's outputs.
  Mbarrier empty[kSize];
  // In a cluster's second CTA: the work index that the first drew for both.
  int indices[kSize];
  Mbarrier index_sent[kSize];
};

}  // namespace expertd::gpu
