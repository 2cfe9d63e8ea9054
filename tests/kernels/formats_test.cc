// Quantised weights, on every backend.
#include <cmath>

#include "tests/kernels/loaded_layer.h"

namespace expertd {
namespace {

using Formats = DeviceTest;
EXPERTD_ON_EVERY_DEVICE(Formats);

// The tensor cores' own rounding flips a few FP8 codes, so a row needs several experts to average.
TEST_P(Formats, RaggedFp8BlocksKeepGateAndUpScalesApart) {
  for (const Format format : {Format::kFp8Block, Format::kFp8Channel}) {
    for (const auto& [hidden, width] : {std::pair(256, 192), {200, 320}, {1056, 72}}) {
      for (const bool gated : {true, false}) {
        const LayerSpec spec = {hidden,          width, 20, 16, {.scoring = Scoring::kSigmoid},
                                {.gated = gated}};
        LoadedLayer layer(NewBackend(), spec, 300, format);
        for (const int tokens : {1, 20, 120}) {
          EXPECT_THAT(layer.Check(RandomTokens(spec, tokens, 1), {}, /*same_rounding=*/true),
                      IsOk())
              << hidden << " by " << width << (gated ? ", gated, " : ", ") << tokens << " tokens";
        }
      }
    }
  }
}

TEST_P(Formats, Mxfp4TakesAnyMultipleOf32) {
  for (const auto& [hidden, width] : {std::pair(96, 2880), {2880, 96}, {32, 32}}) {
    const LayerSpec spec = {hidden, width, 3, 2};
    LoadedLayer layer(NewBackend(), spec, 100, Format::kMxfp4);
    for (const int tokens : {1, 100}) {
      EXPECT_THAT(layer.Check(RandomTokens(spec, tokens, 2)), IsOk()) << hidden << " " << tokens;
    }
  }
}

TEST_P(Formats, EachTakesTheLeastSizesAndAShortLastGroup) {
  for (const Format format : Bf16LayerFormats()) {
    const int least = std::max(InfoOf(format).input_multiple, 8);
    for (const auto& [hidden, width] : {std::pair(256 + least, 128 + 3 * least), {64, least}}) {
      if (HasFp8Activations(format)) continue;  // So few terms do not average its rounding out.
      const LayerSpec spec = {hidden, width, 3, 2};
      LoadedLayer layer(NewBackend(), spec, 40, format);
      for (const int tokens : {1, 40}) {
        EXPECT_THAT(layer.Check(RandomTokens(spec, tokens, 2)), IsOk())
            << FormatName(format) << ", " << hidden << " by " << width;
      }
    }
  }
}

TEST(FormatTable, EachFormatIsTheFirstToHoldItsOwnWeights) {
  const LayerSpec spec = {512, 256, 2, 1};
  for (const Format format : Bf16LayerFormats()) {
    EXPECT_EQ(FormatName(CreateDemoWeights(spec, 1, format)->FormatsOf(0)[Gemm::kUp]),
              FormatName(format));
  }
}

TEST_P(Formats, Mxfp4AgreesWithItsValuesHeldPlain) {
  class Widened final : public WeightSource {
   public:
    Widened() : WeightSource(kBlockedSpec, {0}) {}
    absl::Status ReadScales(MatrixId, MatrixShape, std::span<float>) const override { return {}; }
    absl::StatusOr<std::string> Sample(MatrixId) const override { return ""; }

   private:
    Encoding EncodingOf(MatrixId id) const override {
      return {CodeType::kBF16, ShapeOf(spec(), id.role)};
    }
    absl::Status ReadCodes(MatrixId id, std::span<std::byte> out) const override {
      return CreateDemoWeights(spec(), 1, Format::kMxfp4)->Read(id, DType::kBF16, out);
    }
  };
  const std::vector<float> x = RandomTokens(kBlockedSpec, 20, 3);
  const std::vector plain =
      LoadedLayer(NewBackend(), std::make_unique<Widened>(), 20).Run(x).output;
  EXPECT_THAT(reference::CompareRows(
                  LoadedLayer(NewBackend(), kBlockedSpec, 20, Format::kMxfp4).Run(x).output,
                  std::vector<double>(plain.begin(), plain.end()), kBlockedSpec.hidden_size, 2e-3),
              IsOk());
}

TEST_P(Formats, Fp8GroupsOfZerosOrTinyValuesStayFinite) {
  constexpr int kHidden = kBlockedSpec.hidden_size;
  LoadedLayer layer(NewBackend(), kBlockedSpec, 4, Format::kFp8Block);
  std::vector<float> x = RandomTokens(kBlockedSpec, 4, 4);
  std::fill_n(x.begin(), kHidden, 0.0F);
  std::fill_n(x.begin() + kHidden + kFp8Group, kFp8Group, 0.0F);
  std::fill_n(x.begin() + 2L * kHidden, kFp8Group, 1e-37F);
  std::fill_n(x.begin() + 3L * kHidden, kHidden, 1e-37F);
  EXPECT_THAT(layer.Run(x).output,
              testing::Each(testing::Truly([](float y) { return std::isfinite(y); })));
  EXPECT_THAT(layer.Check(RowsOf(x, kHidden, 0, 3)), IsOk());
}

// Four GEMMs in a row quantise their inputs, so the reference quantises at the same points. Even
// so it cannot follow a GPU closely: each code that is rounded the other way changes the next
// GEMM's input, and so flips more of that one's codes.
TEST_P(Formats, Fp8ExpertsAndFp8ProjectionsMatchTheReference) {
  const bool on_gpu = GetParam() == "cuda";
  const double tolerance = on_gpu ? reference::kFp8RowTolerance : reference::kRowTolerance;
  for (const Format format : {Format::kFp8Block, Format::kFp8Channel}) {
    for (const bool normed : {false, true}) {
      LayerSpec spec = {544, 288, 12, 6, {.scoring = Scoring::kSigmoid}};
      spec.latent_size = 352;
      spec.latent_norm = {normed, 1e-6F, /*has_gain=*/normed};
      spec.shared_width = normed ? 160 : 0;
      const auto source = CreateDemoWeights(spec, 1, format);
      const reference::Layer oracle = {*source, 0, /*fp8_activations=*/on_gpu};
      LoadedLayer layer(NewBackend(), spec, 300, format);
      const std::vector<float> x = RandomTokens(spec, 300, 6);
      for (const int tokens : {4, 30, 140, 300}) {  // On a GPU, each regime in turn.
        const LoadedLayer::Result result = layer.Run(RowsOf(x, spec.hidden_size, 0, tokens));
        const int count = std::min(tokens, 8);
        const auto last_rows = [&](std::span<const float> rows) {
          return RowsOf(rows, spec.hidden_size, tokens - count, count);
        };
        const auto ids = std::span(result.ids).last(static_cast<std::size_t>(spec.top_k) * count);
        const std::vector logits = reference::Logits(oracle, last_rows(x)).value();
        const reference::Routes routes = reference::FollowChoice(oracle, logits, ids).value();
        const std::vector expected = reference::Output(oracle, last_rows(x), routes).value();
        EXPECT_THAT(
            reference::CompareRows(last_rows(result.output), expected, spec.hidden_size, tolerance),
            IsOk())
            << FormatName(format) << ", " << tokens << " tokens";
      }
    }
  }
}

TEST_P(Formats, SharedExpertsAndProjectionsMayHaveAnotherFormat) {
  LayerSpec spec = kBlockedSpec;
  spec.shared_width = 288;
  spec.shared_gated = true;
  for (const Format routed : Bf16LayerFormats()) {
    for (const Format others : {Format::kBf16, Format::kFp8Block, Format::kNvfp4}) {
      spec.latent_size = HasFp8Activations(routed) && HasFp8Activations(others) ? 0 : 352;
      LoadedLayer layer(NewBackend(), CreateDemoWeights(spec, 1, routed, others), 200);
      for (const int tokens : {2, 200}) {
        EXPECT_THAT(layer.Check(RandomTokens(spec, tokens, 5)), IsOk())
            << FormatName(routed) << " with " << FormatName(others) << ", " << tokens << " tokens";
      }
    }
  }
}

}  // namespace
}  // namespace expertd
