// Layers whose BF16 weights are squeezed, against those that keep all 16 bits.
#include <cstdlib>
#include <functional>

#include "base/status.h"
#include "kernels/cuda/common/runtime.h"
#include "tests/kernels/loaded_layer.h"

namespace expertd {
namespace {

// Whether a weight of an expert is zero.
using Pruning = std::function<bool(int expert, int row, int column)>;

class PrunedWeights final : public WeightSource {
 public:
  PrunedWeights(const LayerSpec& spec, Pruning pruning, std::vector<int> layers = {0})
      : WeightSource(spec, std::move(layers)),
        dense_(CreateDemoWeights(spec, 1)),
        pruning_(std::move(pruning)) {}

  absl::Status ReadScales(MatrixId id, MatrixShape block, std::span<float> out) const override {
    return dense_->ReadScales(id, block, out);
  }
  absl::StatusOr<std::string> Sample(MatrixId id) const override { return dense_->Sample(id); }

 private:
  Encoding EncodingOf(MatrixId id) const override {
    return {CodeType::kBF16, ShapeOf(spec(), id.role)};
  }

  absl::Status ReadCodes(MatrixId id, std::span<std::byte> out) const override {
    EXPERTD_RETURN_IF_ERROR(dense_->Read(id, DType::kBF16, out));
    const int inputs = ShapeOf(spec(), id.role).inputs;
    for (int i = 0; IsLarge(id.role) && i < std::ssize(out) / 2; ++i) {
      if (pruning_(id.expert, i / inputs, i % inputs)) out[2L * i] = out[2L * i + 1] = {};
    }
    return absl::OkStatus();
  }

  std::unique_ptr<WeightSource> dense_;
  Pruning pruning_;
};

bool EveryOther(int /*expert*/, int /*row*/, int column) { return column % 2 == 0; }

class Squeezed : public DeviceTest {
 protected:
  static LoadedLayer Load(const LayerSpec& spec, const Pruning& pruning, int tokens,
                          bool squeezes) {
    return {NewBackend(), std::make_unique<PrunedWeights>(spec, pruning), tokens, std::nullopt,
            squeezes};
  }
};
EXPERTD_ON_DEVICES(Squeezed, "cuda");

// Expert 0 stays plain, 1 has dead rows, 2 has dead columns and 3 is dense. Masked routes hold the
// kind of tile while the experts' rows pass through every width.
TEST_P(Squeezed, EveryTileGivesTheBitsOfPlainWeights) {
  const auto pruning = [](int expert, int row, int column) {
    return expert == 0 ? EveryOther(expert, row, column)
                       : (expert == 1 && row % 29 == 0) || (expert == 2 && column % 50 == 0);
  };
  for (const bool gated : {true, false}) {
    LayerSpec spec = {832, 192, 4, 1, {}, {.gated = gated}};
    spec.has_biases = gated;
    spec.shared_width = 64;
    LoadedLayer squeezed = Load(spec, pruning, 1400, true);
    LoadedLayer plain = Load(spec, pruning, 1400, false);
    ASSERT_LT(squeezed.footprint().weights(), plain.footprint().weights() * 9 / 10);
    const std::vector<float> x = RandomTokens(spec, 1400, 1);
    const auto expect_same = [&](int tokens, const Form& form) {
      const auto some = RowsOf(x, spec.hidden_size, 0, tokens);
      EXPECT_TRUE(SameBits(squeezed.Run(some, form).output, plain.Run(some, form).output))
          << tokens << " tokens";
    };
    for (const int tokens : {1, 7, 16}) expect_same(tokens, {});
    for (const int tokens : {192, 640, 1400}) {
      for (int slots = 20; slots <= tokens; slots += 31) {
        Form form = {.top_k = 1, .weights = std::vector(tokens, 1.0F)};
        for (int t = 0; t < tokens; ++t) form.ids.push_back(t < slots ? t % 4 : kNoExpert);
        expect_same(tokens, form);
      }
    }
    EXPECT_THAT(squeezed.Check(RowsOf(x, spec.hidden_size, 0, 40)), IsOk());
  }
}

TEST_P(Squeezed, OnlyTheMatricesThatWouldNotGainKeepSixteenBits) {
  const LayerSpec spec = {1024, 512, 8, 2};
  const auto bits = [&](const Pruning& pruning, bool squeezes = true) {
    const auto bytes = static_cast<double>(Load(spec, pruning, 1, squeezes).footprint().weights());
    return 8 * (bytes - 64 * 1024 * 2) / (8 * 3 * 1024 * 512);  // Less the router.
  };
  const auto dense = [](int, int, int) { return false; };
  EXPECT_NEAR(bits(dense), 12.25, 0.05);
  EXPECT_NEAR(bits(dense, false), 16, 0.01);
  EXPECT_EQ(bits(EveryOther), bits(dense, false));
  EXPECT_NEAR(bits([](int expert, int, int column) { return expert < 2 && column % 2 == 0; }),
              (2 * 16 + 6 * 12.25) / 8, 0.05);
}

TEST_P(Squeezed, WeightsThatOutgrowTheDeviceAreRefusedWithARangeThatFits) {
  if (std::getenv("EXPERTD_LARGE_TESTS") == nullptr) {
    GTEST_SKIP() << "EXPERTD_LARGE_TESTS is not set, and this test fills the GPU";
  }
  const PrunedWeights source({2048, 1024, 8, 2}, EveryOther, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9});
  std::int64_t loaded = 0;
  const auto load = [&](Backend& backend, int layers) {
    return backend.Load(source, {source, std::span(source.layers()).first(layers), 1},
                        [&](std::int64_t done, std::int64_t) {
                          loaded = done;
                          return absl::OkStatus();
                        });
  };
  Footprint one;
  {
    const auto backend = NewBackend();
    ASSERT_THAT(load(*backend, 1), IsOk());
    one = backend->footprint();
  }
  std::size_t free = 0;
  std::size_t total = 0;
  cudaMemGetInfo(&free, &total);
  const std::int64_t room = one.scratch + one.weights() * 17 / 2;
  const auto ballast = gpu::AllocateDevice(static_cast<std::int64_t>(free) - room, nullptr);
  ASSERT_THAT(ballast.status(), IsOk());
  EXPECT_THAT(load(*NewBackend(), 10),
              FailsWith(absl::StatusCode::kResourceExhausted, "layers 0-7 should fit"));
  EXPECT_LT(loaded, 5 * 8 * 3);
  EXPECT_THAT(load(*NewBackend(), 8), IsOk());
}

}  // namespace
}  // namespace expertd
