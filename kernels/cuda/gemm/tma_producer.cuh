// The producer of weights: one thread that fills the ring by TMA. Weights never wait for
// activations, so a down GEMM's weights arrive while its inputs are still being made.
#pragma once

#include <cstdint>

#include "kernels/cuda/arch/sm90/cluster.cuh"
#include "kernels/cuda/arch/sm90/mbarrier.cuh"
#include "kernels/cuda/arch/sm90/tma.cuh"
#include "kernels/cuda/gemm/stage_ring.cuh"
#include "kernels/cuda/routing/batch_params.h"

namespace expertd::gpu {

template <TileShape kTile>
class TmaProducer {
  static_assert(kTile.cluster == 1 || kTile.cluster == kTile.panels,
                "each CTA of a cluster fetches one panel for both");

 public:
  static constexpr int kArrivals = 1;  // At a stage's `full` barrier.

  template <typename Ring>
  EXPERTD_INLINE void Run(Ring& ring, const PackedShape& shape, const WorkTile& work) {
    constexpr int kScaleBytes = Ring::kHasScales ? sizeof(TileScales) : 0;
    const int k_tiles = shape.k_tiles;
    const std::int64_t first_weight_tile = work.first_panel * k_tiles;
    const std::byte* weights =
        work.matrix + shape.tiles_offset + first_weight_tile * work.tile_bytes;
    const auto* scales =
        reinterpret_cast<const TileScales*>(work.matrix + shape.scales_offset) + first_weight_tile;
    const std::uint64_t policy = CachePolicy(work.sole_reader);
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      Mbarrier& full = ring.full[stage_.index];
      ring.empty[stage_.index].Wait(stage_.parity ^ 1);
      full.ArriveExpecting(work.panels * (work.tile_bytes + kScaleBytes));
      // After the expectation, so that the peer's multicast never arrives before it.
      if (kTile.cluster > 1) ring.empty_in_peer[stage_.index].SyncWithPeerCta(stage_.parity);
#pragma unroll
      for (int p = 0; p < kTile.panels; ++p) {
        if (p > 0 && p == work.panels) break;
        if (kTile.cluster > 1 && p != ClusterRank()) continue;
        TmaLoad<kTile.cluster>(ring.stages[stage_.index].subtiles[kSubtilesPerPanel * p],
                               weights + p * k_tiles * work.tile_bytes, work.tile_bytes, full,
                               policy);
        if constexpr (Ring::kHasScales) {
          TmaLoad<kTile.cluster>(&ring.scales[stage_.index].weights[p], scales + p * k_tiles,
                                 kScaleBytes, full, CachePolicy(/*read_once=*/false));
        }
      }
      stage_.Advance(Ring::kStages);
      weights += work.tile_bytes;
      ++scales;
    }
  }

 private:
  RingState stage_;
};

// By one warp, so that the first work tile need not wait for memory to say where its weights lie.
__device__ inline void PrefetchMatrixTables(const BatchParams& params, const GemmList& list) {
  constexpr int kSectorBytes = 32;
  constexpr int kPerSector = kSectorBytes / sizeof(HeldMatrix);
#pragma unroll 1
  for (int g = 0; g < list.count; ++g) {
    const GemmArgs& gemm = list.gemms[g];
    const int count = gemm.routed ? params.held.count : 1;
#pragma unroll 1
    for (int i = threadIdx.x % kWarpSize * kPerSector; i < count; i += kWarpSize * kPerSector) {
      PrefetchToL1(gemm.matrices + i);
    }
  }
}

// By one warp. Memory is idle while the plan is made, so the first experts' weights can come to L2
// already, if there are enough slots that they are likely to be needed.
__device__ inline void PrefetchFirstWeights(const BatchParams& params, const GemmList& list) {
  constexpr int kTilesPerCta = 8;
  const GemmArgs& gemm = list.gemms[0];
  const int lane = threadIdx.x % kWarpSize;
  if (!gemm.routed || params.tokens * params.kind.top_k < params.spec.num_experts) return;
  const int tile = blockIdx.x * kTilesPerCta + lane;
  const int expert = tile / gemm.shape.weight_tiles();
  if (lane >= kTilesPerCta || expert >= params.held.count) return;
  const HeldMatrix matrix = gemm.matrices[expert];
  const std::byte* tiles = matrix.data + gemm.shape.tiles_offset;
  TmaPrefetchToL2(tiles + tile % gemm.shape.weight_tiles() * matrix.tile_bytes, matrix.tile_bytes);
}

}  // namespace expertd::gpu
