// The producers of activations: two warps that gather a work tile's rows into the ring, by
// cp.async, since the rows are scattered. Rows past the tile's end keep stale bytes, whose sums are
// never stored.
#pragma once

#include <cuda/atomic>

#include "kernels/cuda/arch/sm80/async_copy.cuh"
#include "kernels/cuda/arch/sm90/mbarrier.cuh"
#include "kernels/cuda/gemm/stage_ring.cuh"
#include "kernels/cuda/routing/batch_params.h"
#include "kernels/cuda/rows/fp8_quantizer.cuh"

namespace expertd::gpu {

inline constexpr int kGatherWarps = 2;
inline constexpr int kGatherThreads = kGatherWarps * kWarpSize;

// One of GemmArgs::progress.
using ProgressCounter = cuda::atomic_ref<int, cuda::thread_scope_device>;

// Where a work tile's rows lie in its GEMM's input.
struct InputRows {
  __device__ InputRows(const GemmArgs& gemm, const WorkTile& work, const int* token_of_row)
      : count(Uniform(work.rows)),
        by_token(gemm.gathers()),
        base(by_token ? 0 : Uniform(work.first_row)),
        tokens(token_of_row + work.first_row) {}

  // Counted from `base`, which keeps offsets within 32 bits.
  __device__ std::uint32_t operator[](int row) const {
    return by_token ? tokens[min(row, count - 1)] : row;
  }

  int count;
  bool by_token;
  std::int64_t base;
  const int* tokens;
};

// For a down GEMM: returns once every panel of the up GEMM has been stored for this token tile.
template <TileShape kTile>
__device__ void AwaitUpGemm(const GemmArgs& gemm, const WorkTile& work) {
  const int needed = gemm.awaited_panels * kTile.cluster;
  SpinUntil([&] {
    return needed == 0 ||
           ProgressCounter(gemm.progress[work.token_tile]).load(cuda::memory_order_acquire) >=
               needed;
  });
}

// Copies rows as they are, with a thread for each chunk of a row. E4M3 rows bring their scales.
template <typename Input, TileShape kTile>
class CopyingGatherer {
 public:
  static constexpr int kArrivals = kGatherThreads;  // At a stage's `full` barrier.
  struct Shared {};

  __device__ CopyingGatherer(const BatchParams& /*params*/, Shared& /*shared*/) {}

  template <typename Ring>
  EXPERTD_INLINE void Run(Ring& ring, const GemmArgs& gemm, const WorkTile& work,
                          const InputRows& rows) {
    constexpr int kRowsAtOnce = kGatherThreads / kChunksPerRow;
    constexpr int kTurns = kTile.tokens / kRowsAtOnce;
    constexpr int kScaleTurns = CeilDiv(kTile.tokens, kGatherThreads);
    static_assert(kRowsAtOnce % kSwizzleRows == 0, "a thread's rows must share one swizzle");
    const int thread = threadIdx.x % kGatherThreads;
    const int own_row = thread / kChunksPerRow;
    const int chunk = thread % kChunksPerRow;
    const int k_tiles = gemm.shape.k_tiles;  // In E4M3, also the scales of a row.
    const int row_bytes = StrideOf(gemm.input.width) * sizeof(Input);
    std::uint32_t offsets[kTurns];
    std::uint32_t first_scales[kScaleTurns];
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      offsets[i] = rows[own_row + i * kRowsAtOnce] * row_bytes + chunk * kChunkBytes;
    }
    if constexpr (Ring::kHasScales) {
#pragma unroll
      for (int i = 0; i < kScaleTurns; ++i) {
        first_scales[i] = rows[thread + i * kGatherThreads] * k_tiles;
      }
    }
    AwaitUpGemm<kTile>(gemm, work);

    const std::byte* column = gemm.input.data + rows.base * row_bytes;
    const float* scales = gemm.input.group_scales + rows.base * k_tiles;
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
      ring.empty[stage_.index].Wait(stage_.parity ^ 1);
      const std::uint32_t target =
          SharedAddress(ring.stages[stage_.index].tokens) + SwizzledOffset(own_row, chunk);
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        CopyAsyncIf<kChunkBytes>(own_row < rows.count - i * kRowsAtOnce,
                                 target + i * kRowsAtOnce * kKTileBytes, column + offsets[i]);
      }
      if constexpr (Ring::kHasScales) {
#pragma unroll
        for (int i = 0; i < kScaleTurns; ++i) {
          const int row = thread + i * kGatherThreads;
          CopyAsyncIf<sizeof(float)>(row < rows.count,
                                     SharedAddress(ring.scales[stage_.index].tokens + row),
                                     scales + k_tile + first_scales[i]);
        }
      }
      ring.full[stage_.index].ArriveAfterCopies();
      stage_.Advance(Ring::kStages);
      column += kKTileBytes;
    }
  }

 private:
  RingState stage_;
};

// Quantises BF16 rows to E4M3 on their way. The warps take the stages in turn. A warp does one
// scale group, which is one row of a k-tile, at a time, and copies kAhead groups ahead of that.
template <TileShape kTile>
class QuantizingGatherer {
  static constexpr int kAhead = 15;
  static constexpr int kPerLane = kFp8Group / kWarpSize;
  using Values = Packet<__nv_bfloat16, kPerLane>;
  using Codes = Packet<__nv_fp8_e4m3, kPerLane>;

 public:
  static constexpr int kArrivals = kWarpSize;
  struct Shared {
    Values groups[kAhead + 1][kGatherThreads];
  };

  __device__ QuantizingGatherer(const BatchParams& params, Shared& shared)
      : shared_(shared),
        gated_(params.spec.activation.gated),
        k_tile_(Uniform(threadIdx.x % kGatherThreads / kWarpSize)),
        stage_{k_tile_} {}

  template <typename Ring>
  EXPERTD_INLINE void Run(Ring& ring, const GemmArgs& gemm, const WorkTile& work,
                          const InputRows& rows) {
    constexpr int kLanesPerChunk = kChunkBytes / sizeof(Codes);
    const int lane = threadIdx.x % kWarpSize;
    const int k_tiles = gemm.shape.k_tiles;
    const int stride = StrideOf(gemm.input.width);
    // A gated up GEMM with an odd number of panels leaves half of the last group unwritten.
    const int columns = gemm.is_down() && gated_ ? gemm.awaited_panels * kPanelRowPairs : stride;
    const auto* input = reinterpret_cast<const __nv_bfloat16*>(gemm.input.data) +
                        rows.base * stride + kPerLane * lane;
    const auto buffer = [&](unsigned group) {
      return &shared_.groups[group % (kAhead + 1)][threadIdx.x % kGatherThreads];
    };
    int next_k_tile = k_tile_;
    int next_row = 0;
    int copied = 0;
    int taken = 0;
    const auto copy_next = [&] {
      if (next_k_tile < k_tiles) {
        CopyAsyncIf<sizeof(Values)>(true, SharedAddress(buffer(copied++)),
                                    input + rows[next_row] * stride + next_k_tile * kFp8Group);
        if (++next_row == rows.count) {
          next_row = 0;
          next_k_tile += kGatherWarps;
        }
      }
      CommitAsyncCopies();
    };
    AwaitUpGemm<kTile>(gemm, work);
#pragma unroll 1
    for (int i = 0; i < kAhead; ++i) copy_next();

    for (; k_tile_ < k_tiles; k_tile_ += kGatherWarps) {
      ring.empty[stage_.index].Wait(stage_.parity ^ 1);
#pragma unroll 1
      for (int row = 0; row < rows.count; ++row) {
        copy_next();
        AwaitAsyncCopies<kAhead>();
        const Values copy = *buffer(taken++);
        const bool written = k_tile_ * kFp8Group + kPerLane * lane < columns;
        const auto values = (written ? copy : Values{}).template As<float>();
        const auto quantizer = Fp8Quantizer::OfLanes(values);
        std::byte* chunk =
            ring.stages[stage_.index].tokens[0] + SwizzledOffset(row, lane / kLanesPerChunk);
        reinterpret_cast<Codes*>(chunk)[lane % kLanesPerChunk] = quantizer.Quantize(values);
        if (lane == 0) ring.scales[stage_.index].tokens[row] = quantizer.scale();
      }
      ring.full[stage_.index].Arrive();
#pragma unroll
      for (int warp = 0; warp < kGatherWarps; ++warp) stage_.Advance(Ring::kStages);
    }
    k_tile_ -= k_tiles;  // The warps keep alternating across work tiles.
  }

 private:
  Shared& shared_;
  bool gated_;
  int k_tile_;  // This warp's next, counted from the start of the running or the next work tile.
  RingState stage_;
};

}  // namespace expertd::gpu
