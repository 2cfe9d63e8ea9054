// Two warps that bring an item's rows of activations into the ring, a step to a stage. Rows past
// the item's end keep stale bytes, whose sums are never stored.
#pragma once

#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/stage_ring.cuh"
#include "kernels/cuda/work_items.cuh"

namespace expertd::gpu {

inline constexpr int kGatherers = 2 * kWarpSize;

// Where an item's rows lie in its product's input.
struct ItemRows {
  __device__ ItemRows(const ProductWork& work, const Item& item, const int* token_of_row)
      : count(Uniform(item.rows)),
        by_token(work.routed && work.activated),
        base(by_token ? 0 : Uniform(item.first_row)),
        tokens(token_of_row + item.first_row) {}

  // Counted from `base`, which keeps offsets within 32 bits.
  __device__ std::uint32_t operator[](int row) const {
    return by_token ? tokens[min(row, count - 1)] : row;
  }

  int count;
  bool by_token;
  std::int64_t base;
  const int* tokens;
};

// Those items have lower tickets, so running blocks hold them.
template <Tile kTile>
__device__ void AwaitUpItems(const ProductWork& work, const Item& item) {
  const int needed = work.awaited_pairs * kTile.cluster;
  SpinUntil([&] { return needed == 0 || LoadAcquire(&work.progress[item.tile]) >= needed; });
}

// Copies rows as they are, with eight threads to a row.
template <Format kFormat, Tile kTile>
class CopyingGatherer {
  static constexpr bool kFp8 = HasFp8Activations(kFormat);

 public:
  static constexpr int kArrivals = kGatherers;
  struct Shared {};

  __device__ CopyingGatherer(const Pass& /*pass*/, Shared& /*shared*/) {}

  template <typename Ring>
  EXPERTD_INLINE void Run(Ring& ring, const ProductWork& work, const Item& item,
                          const ItemRows& rows) {
    constexpr int kRowsAtOnce = kGatherers / 8;
    constexpr int kTurns = kTile.tokens / kRowsAtOnce;
    constexpr int kScaleTurns = CeilDiv(kTile.tokens, kGatherers);
    static_assert(kRowsAtOnce % 8 == 0, "a thread's rows share one swizzle");
    const int thread = threadIdx.x % kGatherers;
    const int own_row = thread / 8;
    const int chunk = thread % 8;
    const int steps = work.shape.steps;
    const int row_bytes = StrideOf(work.input.width) * (kFp8 ? 1 : 2);
    std::uint32_t offsets[kTurns];
    std::uint32_t first_scales[kScaleTurns];
#pragma unroll
    for (int i = 0; i < kTurns; ++i)
      offsets[i] = rows[own_row + i * kRowsAtOnce] * row_bytes + chunk * 16;
#pragma unroll
    for (int i = 0; kFp8 && i < kScaleTurns; ++i)
      first_scales[i] = rows[thread + i * kGatherers] * steps;
    AwaitUpItems<kTile>(work, item);

    const std::byte* column = work.input.data + rows.base * row_bytes;
    const float* scales = work.input.scales + rows.base * steps;
    for (int step = 0; step < steps; ++step, stage_.Advance(Ring::kStages), column += kStepBytes) {
      ring.free[stage_.index].Wait(stage_.parity ^ 1);
      const std::uint32_t target =
          SharedAddress(ring.stages[stage_.index].tokens) + SwizzledOffset(own_row, chunk);
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        CopyAsyncIf<16>(own_row < rows.count - i * kRowsAtOnce,
                        target + i * kRowsAtOnce * kStepBytes, column + offsets[i]);
      }
#pragma unroll
      for (int i = 0; kFp8 && i < kScaleTurns; ++i) {
        const int row = thread + i * kGatherers;
        CopyAsyncIf<4>(row < rows.count, SharedAddress(ring.scales[stage_.index].tokens + row),
                       scales + step + first_scales[i]);
      }
      ring.full[stage_.index].ArriveAfterCopies();
    }
  }

 private:
  Cursor stage_;
};

// Quantises BF16 rows to E4M3. The warps take the stages in turn, and one row of a step at a time,
// which was copied kAhead such groups earlier.
template <Tile kTile>
class QuantizingGatherer {
  static constexpr int kAhead = 15;
  using Four = Packet<__nv_bfloat16, kFp8Group / kWarpSize>;

 public:
  static constexpr int kArrivals = kWarpSize;
  struct Shared {
    Four groups[kAhead + 1][kGatherers];
  };

  __device__ QuantizingGatherer(const Pass& pass, Shared& shared)
      : shared_(shared),
        gated_(pass.spec.activation.gated),
        first_step_(Uniform(threadIdx.x % kGatherers / kWarpSize)),
        stage_{first_step_} {}

  template <typename Ring>
  EXPERTD_INLINE void Run(Ring& ring, const ProductWork& work, const Item& item,
                          const ItemRows& rows) {
    const int lane = threadIdx.x % kWarpSize;
    const int steps = work.shape.steps;
    const int stride = StrideOf(work.input.width);
    // Gated up items can leave the last group's second half unwritten.
    const int columns = work.awaited_pairs > 0 && gated_ ? work.awaited_pairs * kBlockRows : stride;
    const auto* input =
        reinterpret_cast<const __nv_bfloat16*>(work.input.data) + rows.base * stride + 4 * lane;
    const auto place = [&](unsigned group) {
      return &shared_.groups[group % (kAhead + 1)][threadIdx.x % kGatherers];
    };
    int next_step = first_step_, next_row = 0, copied = 0, taken = 0;
    const auto copy_next = [&] {
      if (next_step < steps) {
        CopyAsyncIf<8>(true, SharedAddress(place(copied++)),
                       input + rows[next_row] * stride + next_step * kFp8Group);
        if (++next_row == rows.count) next_row = 0, next_step += 2;
      }
      CommitAsyncCopies();
    };
    AwaitUpItems<kTile>(work, item);
#pragma unroll 1
    for (int i = 0; i < kAhead; ++i) copy_next();

    for (; first_step_ < steps;
         first_step_ += 2, stage_.Advance(Ring::kStages), stage_.Advance(Ring::kStages)) {
      ring.free[stage_.index].Wait(stage_.parity ^ 1);
#pragma unroll 1
      for (int row = 0; row < rows.count; ++row) {
        copy_next();
        AwaitAsyncCopies<kAhead>();
        const Four four = *place(taken++);
        auto values =
            (first_step_ * kFp8Group + 4 * lane < columns ? four : Four{}).template As<float>();
        float largest = 0;
        for (const float value : values.at) largest = fmaxf(largest, fabsf(value));
        const Fp8Scale scale(
            __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(largest))));
        for (float& value : values.at) value *= scale.inverse;
        std::byte* target =
            ring.stages[stage_.index].tokens[0] + SwizzledOffset(row, lane / 4) + lane % 4 * 4;
        *reinterpret_cast<Packet<__nv_fp8_e4m3, 4>*>(target) = values.template As<__nv_fp8_e4m3>();
        if (lane == 0) ring.scales[stage_.index].tokens[row] = scale.value;
      }
      ring.full[stage_.index].Arrive();
    }
    first_step_ -= steps;
  }

 private:
  Shared& shared_;
  bool gated_;
  int first_step_;  // This warp's, in the next item.
  Cursor stage_;
};

}  // namespace expertd::gpu
