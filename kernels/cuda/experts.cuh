// The expert product: gate and up with the activation, then down, in one persistent kernel.
//
// Weights are the product's 64-row operand and tokens its narrow one, so a batch pads to 8 tokens.
// Every sum walks its steps in order on one accumulator, whatever the tile or its width: that is
// what gives a token the same bits in any batch.
//
// A block has four roles, joined by a ring of items and a ring of stages:
//   the scheduler   draws tickets, and fetches weights with bulk copies;
//   the gatherers   fetch the tokens' rows, once the up items that make them have finished;
//   the multipliers (two warpgroups) run the product and store its results;
//   the announcer   tells other blocks that an up item is stored, sparing multipliers the fence.
// Weights never wait for activations, so a down item's weights arrive while its inputs are made.
//
// A weight format supplies `Element`, the compute type, and `Multiply`: see plain_format.cuh.
#pragma once

#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/stages.h"
#include "kernels/cuda/wgmma.cuh"
#include "kernels/cuda/work_items.cuh"

namespace expertd::gpu {

// A position in a ring of buffers, and the parity of the lap.
template <int kSize>
struct Cursor {
  __device__ void Advance() {
    if (++index == kSize) index = 0, parity ^= 1;
  }

  int index = 0;
  int parity = 0;
};

template <typename Format, typename Tile>
struct ExpertBlock {
  static constexpr int kMultiplierGroups = 2;
  static constexpr int kMultiplierWarps = 4 * kMultiplierGroups;
  static constexpr int kThreads = (1 + kMultiplierGroups) * kWarpgroupSize;
  static constexpr int kGatherers = 2 * kWarpSize;
  static constexpr int kBlocksPerGroup = Tile::kBlocks / kMultiplierGroups;
  static constexpr int kItems = 4;
  static_assert(kBlocksPerGroup == 1 || kBlocksPerGroup == 2, "a group has a pair, or half of one");

  struct Stage {
    std::byte weights[Tile::kBlocks][kBlockBytes];
    std::byte tokens[Tile::kTokens][kStepBytes];
  };
  static constexpr int kStages = 224 * 1024 / sizeof(Stage);
  static_assert(sizeof(Stage) % 1024 == 0, "the swizzle repeats every 1024 bytes");

  Stage stages[kStages];
  Barrier stage_full[kStages];
  Barrier stage_free[kStages];
  Item items[kItems];
  Barrier item_posted[kItems];
  Barrier item_stored[kItems];
  Barrier item_free[kItems];

  __device__ void InitBarriers() {
    for (int i = 0; i < kStages; ++i) {
      stage_full[i].Init(1 + kGatherers);
      stage_free[i].Init(kMultiplierWarps);
    }
    for (int i = 0; i < kItems; ++i) {
      item_posted[i].Init(1);
      item_stored[i].Init(kMultiplierWarps);
      item_free[i].Init(1);
    }
    FenceAsyncProxy();
  }

  // One thread.
  __device__ void Schedule(const Pass& pass) {
    int ticket = atomicAdd(pass.scratch.next_ticket, 1);
    AwaitPreviousKernel();
    const int num_tiles = *pass.scratch.num_tiles;
    Cursor<kStages> stage;
    for (Cursor<kItems> slot;; slot.Advance()) {
      const Item item = ItemOfTicket<Tile>(pass, num_tiles, ticket);
      item_free[slot.index].Wait(slot.parity ^ 1);
      items[slot.index] = item;
      item_posted[slot.index].Arrive();
      if (item.weights == nullptr) return;

      const std::uint64_t policy = CachePolicy(item.sole_reader);
      for (int step = 0; step < item.steps; ++step, stage.Advance()) {
        stage_free[stage.index].Wait(stage.parity ^ 1);
        stage_full[stage.index].ArriveExpecting(item.block_rows * kBlockBytes);
        for (int b = 0; b < item.block_rows; ++b) {
          CopyBulk(stages[stage.index].weights[b],
                   item.weights + (b * item.steps + step) * kBlockBytes, kBlockBytes,
                   stage_full[stage.index], policy);
        }
      }
      ticket = atomicAdd(pass.scratch.next_ticket, 1);
    }
  }

  // Calls `work` with each item that the scheduler posts, and its place in the ring.
  template <typename Work>
  __device__ void ForEachItem(const Work& work) {
    AwaitPreviousKernel();
    for (Cursor<kItems> slot;; slot.Advance()) {
      item_posted[slot.index].Wait(slot.parity);
      const Item item = items[slot.index];
      if (item.weights == nullptr) return;
      work(item, slot);
    }
  }

  // One thread.
  __device__ void Announce(const Pass& pass) {
    ForEachItem([&](const Item& item, Cursor<kItems> slot) {
      item_stored[slot.index].Wait(slot.parity);
      if (!item.down) IncrementRelease(&pass.scratch.finished_up_items[item.tile]);
      item_free[slot.index].Arrive();
    });
  }

  // Those items have lower tickets, so running blocks hold them. The bound turns a bug into an
  // error.
  __device__ static void AwaitUpItems(const Pass& pass, int tile) {
    constexpr int kMostPolls = 1 << 26;
    const int needed = ItemsPerTile<Tile>(pass.geometry.up);
    for (int polls = 0; LoadAcquire(&pass.scratch.finished_up_items[tile]) < needed; ++polls) {
      if (polls == kMostPolls) __trap();
    }
  }

  // Eight threads to a row. Rows past the item's end keep stale bytes, whose sums are never stored.
  __device__ void Gather(const Pass& pass) {
    constexpr int kRowsAtOnce = kGatherers / 8;
    constexpr int kTurns = Tile::kTokens / kRowsAtOnce;
    static_assert(kRowsAtOnce % 8 == 0, "a thread's rows share one swizzle");
    const int own_row = threadIdx.x % kGatherers / 8;
    const int chunk = threadIdx.x % 8;
    Cursor<kStages> stage;
    ForEachItem([&](const Item& item, Cursor<kItems>) {
      std::uint32_t sources[kTurns];
#pragma unroll
      for (int i = 0; i < kTurns; ++i) {
        const int row = item.first_row + min(own_row + i * kRowsAtOnce, item.rows - 1);
        sources[i] = item.down ? row : pass.scratch.token_of_row[row];
      }
      if (item.down) AwaitUpItems(pass, item.tile);
      const std::uint32_t row_bytes = item.steps * kStepBytes;
      const auto* column =
          reinterpret_cast<const std::byte*>(item.down ? pass.scratch.h : pass.x) + chunk * 16;
      for (int step = 0; step < item.steps; ++step, stage.Advance(), column += kStepBytes) {
        stage_free[stage.index].Wait(stage.parity ^ 1);
        const std::uint32_t target =
            SharedAddress(stages[stage.index].tokens) + SwizzledOffset(own_row, chunk);
#pragma unroll
        for (int i = 0; i < kTurns; ++i) {
          if (own_row + i * kRowsAtOnce >= item.rows) break;
          CopyAsync16(target + i * kRowsAtOnce * kStepBytes,
                      column + std::uint64_t{sources[i]} * row_bytes);
        }
        stage_full[stage.index].ArriveAfterCopies();
      }
    });
    AwaitAsyncCopies();
  }

  using Sums = Accumulator[kBlocksPerGroup];

  // The main loop, at the narrowest width from kLeast to kMost that holds the item's rows.
  template <int kLeast, int kMost>
  __device__ void Accumulate(const Item& item, int first_block, Cursor<kStages>& stage,
                             Sums& sums) {
    if constexpr (kLeast < kMost) {
      constexpr int kMiddle = (kLeast + kMost) / 16 * 8;
      if (item.rows <= kMiddle) return Accumulate<kLeast, kMiddle>(item, first_block, stage, sums);
      return Accumulate<kMiddle + 8, kMost>(item, first_block, stage, sums);
    } else {
      int previous = 0;
#pragma unroll 1
      for (int step = 0; step < item.steps; ++step, stage.Advance()) {
        const Stage& operands = stages[stage.index];
        stage_full[stage.index].Wait(stage.parity);
        FenceAsyncProxy();
        BeginProducts();
        Format::template Multiply<kMost>(sums, operands.weights[first_block], operands.tokens,
                                         step > 0);
        CommitProducts();
        AwaitProducts<1>();
        if (step > 0) stage_free[previous].ArriveAsWarp();
        previous = stage.index;
      }
      AwaitProducts<0>();
      stage_free[previous].ArriveAsWarp();
    }
  }

  // Stores kPerBlock outputs of each block for each row. `finish` makes them from a thread's two
  // sums.
  template <int kPerBlock, typename Finish>
  __device__ static void Store(const Item& item, int first_block, const Sums& sums,
                               std::uint16_t* matrix, int stride, const Finish& finish) {
    constexpr int kCount = kPerBlock * kBlocksPerGroup;
    using Outputs = Packet<typename Format::Element, kCount>;
    const int block_row = item.first_block_row + first_block;
    const int place =
        block_row / 2 * kBlockRows + threadIdx.x % kWarpgroupSize / 4 * 2 + block_row % 2;
    const int own_row = threadIdx.x % 4 * 2;
    std::uint16_t* first =
        matrix + std::int64_t{item.first_row + own_row} * stride + place * kPerBlock;
#pragma unroll
    for (int j = 0; j < Tile::kTokens / 8; ++j) {
      if (8 * j >= item.rows) break;
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        Packet<float, kCount> values;
#pragma unroll
        for (int b = 0; b < kBlocksPerGroup; ++b) {
          finish(sums[b].at[j][0][c], sums[b].at[j][1][c], &values.at[b * kPerBlock]);
        }
        const Outputs outputs = values.template As<typename Format::Element>();
        if (8 * j + own_row + c < item.rows) {
          *reinterpret_cast<Outputs*>(first + (8 * j + c) * stride) = outputs;
        }
      }
    }
  }

  __device__ void Multiply(const Pass& pass) {
    // The shuffle tells the compiler that this is the same across the warp.
    const int group = __shfl_sync(kAllLanes, threadIdx.x / kWarpgroupSize - 1, 0);
    const int first_block = group * kBlocksPerGroup;
    Cursor<kStages> stage;
    ForEachItem([&](const Item& item, Cursor<kItems> slot) {
      Sums sums;
      Accumulate<8, Tile::kTokens>(item, first_block, stage, sums);
#pragma unroll
      for (Accumulator& block : sums) PinAccumulator(block);
      if (first_block < item.block_rows && item.down) {
        Store<2>(item, first_block, sums, pass.scratch.y, pass.geometry.y_stride,
                 [](float even, float odd, float* out) { out[0] = even, out[1] = odd; });
      } else if (first_block < item.block_rows) {
        Store<1>(item, first_block, sums, pass.scratch.h, pass.geometry.h_stride,
                 [](float gate, float up, float* out) {
                   *out = __fdividef(gate, 1.0F + __expf(-gate)) * up;
                 });
      }
      item_stored[slot.index].ArriveAsWarp();
    });
  }
};

template <typename Format, typename Tile>
__global__ void __launch_bounds__(ExpertBlock<Format, Tile>::kThreads, 1)
    ExpertsKernel(const __grid_constant__ Pass pass) {
  using Block = ExpertBlock<Format, Tile>;
  extern __shared__ __align__(1024) std::byte shared_memory[];
  Block& block = *reinterpret_cast<Block*>(shared_memory);
  ReleaseNextKernel();
  if (threadIdx.x == 0) block.InitBarriers();
  __syncthreads();

  constexpr bool kLendRegisters = Block::kBlocksPerGroup > 1;
  if (threadIdx.x >= kWarpgroupSize) {
    if constexpr (kLendRegisters) GrowRegisters<216>();
    block.Multiply(pass);
  } else {
    if constexpr (kLendRegisters) ShrinkRegisters<72>();
    if (threadIdx.x == 0) {
      block.Schedule(pass);
    } else if (threadIdx.x == kWarpSize) {
      block.Announce(pass);
    } else if (threadIdx.x >= kWarpgroupSize - Block::kGatherers) {
      block.Gather(pass);
    }
  }
}

template <typename Format, typename Tile>
cudaError_t LaunchExpertTile(const Pass& pass, int sm_count, cudaStream_t stream) {
  using Block = ExpertBlock<Format, Tile>;
  static const cudaError_t configured = cudaFuncSetAttribute(
      ExpertsKernel<Format, Tile>, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Block));
  if (configured != cudaSuccess) return configured;
  const LaunchShape shape = {.grid = dim3(sm_count),
                             .threads = Block::kThreads,
                             .shared_bytes = sizeof(Block),
                             .overlap_previous = true};
  return Launch(ExpertsKernel<Format, Tile>, shape, stream, pass);
}

template <typename Format>
cudaError_t LaunchExperts(const Pass& pass, int sm_count, cudaStream_t stream) {
  return pass.wide ? LaunchExpertTile<Format, WideTile>(pass, sm_count, stream)
                   : LaunchExpertTile<Format, NarrowTile>(pass, sm_count, stream);
}

}  // namespace expertd::gpu
