// A CTA has one weight tile, and each thread the weights that it would give to the MMAs.
#include "kernels/cuda/common/accumulator.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/formats/bf16_squeezed.cuh"

namespace expertd::gpu {
namespace {

constexpr int kThreads = kSubtilesPerPanel * kWarpgroupSize;

class TileSqueezer {
 public:
  __device__ explicit TileSqueezer(const std::byte* plain_tiles) {
    const std::byte* tile = plain_tiles + std::int64_t{blockIdx.x} * kPlainTileBytes;
    const auto two_weights = [&](int half, int chunk) {
      const int row = threadIdx.x / kWarpgroupSize * kSubtileRows + AccumulatorRow(half);
      return reinterpret_cast<const std::uint32_t*>(
          tile + SwizzledOffset(row, chunk))[lane() % kQuadLanes];
    };
#pragma unroll
    for (int k = 0; k < kMmasPerKTile; ++k) {
      operands_[k] = {two_weights(0, 2 * k), two_weights(1, 2 * k), two_weights(0, 2 * k + 1),
                      two_weights(1, 2 * k + 1)};
    }
    ChooseBase();
  }

  __device__ bool escapes() const { return escaping_lanes_ >> lane() & 1; }

  __device__ void Write(std::byte* start) const {
    __shared__ int escapes_of_warp[kThreads / kWarpSize];
    if (lane() == 0) escapes_of_warp[warp()] = __popc(escaping_lanes_);
    __syncthreads();
    int first_escape = sizeof(SqueezedTile);
    for (int w = 0; w < warp(); ++w) first_escape += escapes_of_warp[w] * sizeof(KTileWords);

    KTileWords low_bytes[2];
    KTileWords nibbles;
    KTileWords escape;
#pragma unroll
    for (int k = 0; k < kMmasPerKTile; ++k) {
      const auto codes = SqueezedOperand::Encode(operands_[k], base_);
      low_bytes[0].at[k] = codes.low_bytes[0];
      low_bytes[1].at[k] = codes.low_bytes[1];
      nibbles.at[k] = codes.nibbles;
      escape.at[k] = codes.escape;
    }
    auto& tile = *reinterpret_cast<SqueezedTile*>(start);
    const int subtile = threadIdx.x / kWarpgroupSize;
    const int thread = threadIdx.x % kWarpgroupSize;
    for (int i = 0; i < 2; ++i) tile.subtiles[subtile].low_bytes[i][thread] = low_bytes[i];
    tile.subtiles[subtile].nibbles[thread] = nibbles;
    if (lane() == 0) {
      tile.warps[subtile][thread / kWarpSize] = {escaping_lanes_, static_cast<std::uint16_t>(base_),
                                                 static_cast<std::uint16_t>(first_escape)};
    }
    const int rank = __popc(escaping_lanes_ & ((1U << lane()) - 1));
    if (escapes()) reinterpret_cast<KTileWords*>(start + first_escape)[rank] = escape;
  }

 private:
  __device__ static int warp() { return threadIdx.x / kWarpSize; }
  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  // Each lane proposes the span that ends at its largest weight, and the fewest escapes win.
  __device__ void ChooseBase() {
    constexpr int kSpan = 7;
    constexpr int kNoSign = 0x7F;
    int least = kNoSign;  // Of the high bytes.
    int most = 0;
    for (const uint4& operand : operands_) {
      for (const std::uint32_t two : {operand.x, operand.y, operand.z, operand.w}) {
        const int first = two >> 8 & kNoSign;
        const int second = two >> 24 & kNoSign;
        least = min(least, min(first, second));
        most = max(most, max(first, second));
      }
    }
    for (int proposer = 0; proposer < kWarpSize; ++proposer) {
      const int base = max(__shfl_sync(kAllLanes, most, proposer) - kSpan, 0);
      const unsigned lanes = __ballot_sync(kAllLanes, least < base || most > base + kSpan);
      if (__popc(lanes) < __popc(escaping_lanes_)) {
        escaping_lanes_ = lanes;
        base_ = base;
      }
    }
  }

  uint4 operands_[kMmasPerKTile];
  std::uint32_t base_ = 0;
  std::uint32_t escaping_lanes_ = kAllLanes;
};

__global__ void MeasureKernel(const std::byte* plain_tiles, int* most_bytes) {
  const int escapes = __syncthreads_count(TileSqueezer(plain_tiles).escapes());
  if (threadIdx.x == 0) atomicMax(most_bytes, sizeof(SqueezedTile) + escapes * sizeof(KTileWords));
}

__global__ void SqueezeKernel(const std::byte* plain_tiles, int tile_bytes, std::byte* tiles) {
  TileSqueezer(plain_tiles).Write(tiles + std::int64_t{blockIdx.x} * tile_bytes);
}

}  // namespace

void LaunchMeasureSqueezed(const std::byte* plain_tiles, int count, int* most_bytes,
                           LaunchChain& chain) {
  Launch(MeasureKernel, {dim3(count), kThreads}, chain, plain_tiles, most_bytes);
}

void LaunchSqueeze(const std::byte* plain_tiles, int count, int tile_bytes, std::byte* tiles,
                   LaunchChain& chain) {
  Launch(SqueezeKernel, {dim3(count), kThreads}, chain, plain_tiles, tile_bytes, tiles);
}

}  // namespace expertd::gpu
