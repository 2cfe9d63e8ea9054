// Turns a packed BF16 matrix's pairs into those of squeezed_codes.cuh. A block of threads has one
// pair, and each thread the weights that it would give to the products.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/squeezed_codes.cuh"
#include "kernels/cuda/stages.h"

namespace expertd::gpu {
namespace {

constexpr int kThreads = 2 * kWarpgroupSize;

class PairSqueezer {
 public:
  __device__ explicit PairSqueezer(const std::byte* plain_pairs) {
    const std::byte* pair = plain_pairs + std::int64_t{blockIdx.x} * PairBytes(Format::kBf16);
    const auto two_weights = [&](int half, int chunk) {
      const int row = 16 * warp() + 8 * half + lane() / 4;
      return reinterpret_cast<const std::uint32_t*>(pair + SwizzledOffset(row, chunk))[lane() % 4];
    };
#pragma unroll
    for (int k = 0; k < kProductsPerStep; ++k) {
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
    int first_escape = sizeof(SqueezedPair);
    for (int w = 0; w < warp(); ++w) first_escape += escapes_of_warp[w] * sizeof(StepWords);

    StepWords low_bytes[2], nibbles, escape;
#pragma unroll
    for (int k = 0; k < kProductsPerStep; ++k) {
      const auto codes = SqueezedOperand::Encode(operands_[k], base_);
      low_bytes[0].at[k] = codes.low_bytes[0], low_bytes[1].at[k] = codes.low_bytes[1];
      nibbles.at[k] = codes.nibbles, escape.at[k] = codes.escape;
    }
    auto& pair = *reinterpret_cast<SqueezedPair*>(start);
    const int block = threadIdx.x / kWarpgroupSize;
    const int thread = threadIdx.x % kWarpgroupSize;
    for (int i = 0; i < 2; ++i) pair.blocks[block].low_bytes[i][thread] = low_bytes[i];
    pair.blocks[block].nibbles[thread] = nibbles;
    if (lane() == 0) {
      pair.warps[block][thread / kWarpSize] = {escaping_lanes_, static_cast<std::uint16_t>(base_),
                                               static_cast<std::uint16_t>(first_escape)};
    }
    const int rank = __popc(escaping_lanes_ & ((1U << lane()) - 1));
    if (escapes()) reinterpret_cast<StepWords*>(start + first_escape)[rank] = escape;
  }

 private:
  __device__ static int warp() { return threadIdx.x / kWarpSize; }
  __device__ static int lane() { return threadIdx.x % kWarpSize; }

  // Each lane proposes the span that ends at its largest weight, and the fewest escapes win.
  __device__ void ChooseBase() {
    constexpr int kSpan = 7;
    int least = 127, most = 0;
    for (const uint4& operand : operands_) {
      for (const std::uint32_t two : {operand.x, operand.y, operand.z, operand.w}) {
        const int first = two >> 8 & 127, second = two >> 24 & 127;
        least = min(least, min(first, second)), most = max(most, max(first, second));
      }
    }
    for (int proposer = 0; proposer < kWarpSize; ++proposer) {
      const int base = max(__shfl_sync(kAllLanes, most, proposer) - kSpan, 0);
      const unsigned lanes = __ballot_sync(kAllLanes, least < base || most > base + kSpan);
      if (__popc(lanes) < __popc(escaping_lanes_)) escaping_lanes_ = lanes, base_ = base;
    }
  }

  uint4 operands_[kProductsPerStep];
  std::uint32_t base_ = 0;
  std::uint32_t escaping_lanes_ = kAllLanes;
};

__global__ void SurveyKernel(const std::byte* plain_pairs, int* most_bytes) {
  const int escapes = __syncthreads_count(PairSqueezer(plain_pairs).escapes());
  if (threadIdx.x == 0) atomicMax(most_bytes, sizeof(SqueezedPair) + escapes * sizeof(StepWords));
}

__global__ void SqueezeKernel(const std::byte* plain_pairs, int pair_bytes, std::byte* pairs) {
  PairSqueezer(plain_pairs).Write(pairs + std::int64_t{blockIdx.x} * pair_bytes);
}

}  // namespace

void LaunchSurvey(const std::byte* plain_pairs, int count, int* most_bytes, Chain& chain) {
  Launch(SurveyKernel, {dim3(count), kThreads}, chain, plain_pairs, most_bytes);
}

void LaunchSqueeze(const std::byte* plain_pairs, int count, int pair_bytes, std::byte* pairs,
                   Chain& chain) {
  Launch(SqueezeKernel, {dim3(count), kThreads}, chain, plain_pairs, pair_bytes, pairs);
}

}  // namespace expertd::gpu
