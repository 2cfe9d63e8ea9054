// Squeezing BF16 weights and decoding them gives back every bit.
#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <numeric>
#include <random>

#include "kernels/cuda/common/runtime.h"
#include "kernels/cuda/formats/gpu_format.h"
#include "model/checkpoint/checkpoint.h"
#include "tests/kernels/unsqueeze.h"
#include "tests/support/devices.h"
#include "tests/support/matchers.h"

namespace expertd::gpu {
namespace {

using Bits = std::vector<std::uint16_t>;

constexpr int kTileWeights = kPlainTileBytes / 2;

class SqueezedBits : public DeviceTest {
 protected:
  // Squeezes a matrix, whatever that saves, and expects the same back. Returns each tile's size.
  static std::vector<int> RoundTrip(const Bits& weights, int inputs) {
    const MatrixShape matrix = {static_cast<int>(weights.size() / inputs), inputs};
    const GpuFormat format = GpuFormatOf(Format::kBf16);
    const PackedShape shape({matrix, {Factor()}}, format.sizes, true);
    const int count = shape.weight_tiles();
    const auto allocate = [](std::int64_t bytes) { return AllocateDevice(bytes, nullptr).value(); };
    const auto run = [](auto launch, const auto&... arguments) {
      LaunchChain chain;
      launch(arguments..., chain);
      EXPECT_EQ(chain.error, cudaSuccess);
    };
    const auto fetch = []<typename Element>(std::vector<Element> values, const DeviceMemory& from) {
      EXPECT_EQ(
          cudaMemcpy(values.data(), from.get(), values.size() * sizeof(Element), cudaMemcpyDefault),
          cudaSuccess);
      return values;
    };
    const DeviceMemory codes = allocate(2 * matrix.elements());
    cudaMemcpy(codes.get(), weights.data(), 2 * weights.size(), cudaMemcpyDefault);
    const DeviceMemory plain = allocate(shape.most_bytes());
    run(format.launch_pack, UnpackedMatrix{.shape = matrix, .codes = codes.get()}, shape,
        plain.get());

    const DeviceMemory measured = allocate(count * std::int64_t{sizeof(int)});
    for (std::int64_t tile = 0; tile < count; ++tile) {
      run(LaunchMeasureSqueezed, plain.get() + tile * kPlainTileBytes, 1,
          reinterpret_cast<int*>(measured.get()) + tile);
    }
    std::vector<int> sizes = fetch(std::vector<int>(count), measured);
    const int tile_bytes = std::ranges::max(sizes);
    const DeviceMemory squeezed = allocate(std::int64_t{count} * tile_bytes);
    run(LaunchSqueeze, plain.get(), count, tile_bytes, squeezed.get());
    const DeviceMemory back = allocate(shape.most_bytes());
    run(LaunchUnsqueeze, squeezed.get(), count, tile_bytes, back.get());
    const Bits room(shape.most_bytes() / 2);
    EXPECT_TRUE(fetch(room, back) == fetch(room, plain));
    return sizes;
  }

  static Bits EveryPattern() {
    Bits patterns(1 << 16);
    std::iota(patterns.begin(), patterns.end(), 0);
    return patterns;
  }

  static Bits Read(const WeightSource& source, MatrixId id) {
    Bits bits(ShapeOf(source.spec(), id.role).elements());
    EXPECT_THAT(source.Read(id, DType::kBF16, std::as_writable_bytes(std::span(bits))), IsOk());
    return bits;
  }
};
EXPERTD_ON_DEVICES(SqueezedBits, "cuda");

TEST_P(SqueezedBits, EveryPatternComesBackAmongItsNeighbours) {
  EXPECT_THAT(RoundTrip(EveryPattern(), 64), testing::Each(kLeastSqueezedBytes));
}

TEST_P(SqueezedBits, EveryPatternComesBackWhenEveryThreadEscapes) {
  Bits patterns = EveryPattern();
  // NOLINTNEXTLINE(bugprone-random-generator-seed): a test must repeat.
  std::ranges::shuffle(patterns, std::mt19937(1));
  EXPECT_THAT(RoundTrip(patterns, 64), testing::Each(testing::Gt(kPlainTileBytes)));
}

TEST_P(SqueezedBits, EveryPatternComesBackAsAnOutlierAtAnyScale) {
  constexpr int kSpacing = 67;  // So that outliers fall on every place of a tile.
  for (const float deviation : {0.0F, 1e-38F, 1e-30F, 0.02F, 1.0F, 1e38F}) {
    Bits weights(kSpacing << 16);
    FillNormal(2, deviation, DType::kBF16, std::as_writable_bytes(std::span(weights)));
    for (const std::size_t pattern : EveryPattern()) weights[kSpacing * pattern] = pattern;
    RoundTrip(weights, 64);
  }
}

TEST_P(SqueezedBits, AnOutlierCostsSixteenBytesWhetherItIsTinyOrHuge) {
  Bits weights(3UL * kTileWeights, 0x3C00);
  weights[kTileWeights + 77] = 0;
  weights[2 * kTileWeights + 5000] = 0x7F00;
  EXPECT_THAT(RoundTrip(weights, 64),
              testing::ElementsAre(kLeastSqueezedBytes, kLeastSqueezedBytes + 16,
                                   kLeastSqueezedBytes + 16));
}

TEST_P(SqueezedBits, TrainedWeightsComeBack) {
  const char* directory = std::getenv("EXPERTD_TRAINED_MODEL");
  if (directory == nullptr) GTEST_SKIP() << "EXPERTD_TRAINED_MODEL is not set";
  const auto source = OpenCheckpoint(directory).value().weights;
  double tiles = 0;
  double escapes = 0;
  double held_bytes = 0;
  for (const MatrixId id : MatricesOf(source->spec(), source->layers().front())) {
    if (!IsLarge(id.role)) continue;
    const std::vector<int> sizes =
        RoundTrip(Read(*source, id), ShapeOf(source->spec(), id.role).inputs);
    for (const int bytes : sizes) {
      tiles += 1;
      escapes += (bytes - kLeastSqueezedBytes) / 16.0;
      held_bytes += RoundUp(std::ranges::max(sizes), kSqueezedAlignment);
    }
  }
  const double weights = tiles * kTileWeights;
  std::cout << 1e4 * escapes / weights << " escapes in 10,000 weights, and "
            << 8 * held_bytes / weights << " bits a weight\n";
  EXPECT_LT(held_bytes, tiles * kMostSqueezedBytes);
}

}  // namespace
}  // namespace expertd::gpu
