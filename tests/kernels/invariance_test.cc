// A token's bits depend on nothing but the token.
#include <cmath>
#include <limits>
#include <set>

#include "kernels/cpu/cpu_backend.h"
#include "tests/kernels/loaded_layer.h"

namespace expertd {
namespace {

using Invariance = DeviceTest;
EXPERTD_ON_EVERY_DEVICE(Invariance);

constexpr int kHidden = kRaggedSpec.hidden_size;

TEST_P(Invariance, ATokenHasTheSameBitsAloneAndInAnyBatch) {
  for (const DType compute_type : {DType::kBF16, DType::kF16}) {
    // Wide enough that each of the router's warps has several steps.
    const LayerSpec spec = {.hidden_size = 1096,
                            .expert_width = 72,
                            .num_experts = 40,
                            .top_k = 3,
                            .compute_type = compute_type,
                            .router_type = DType::kBF16};
    LoadedLayer layer(NewBackend(), spec, 5000);
    const std::vector<float> x = RandomTokens(spec, 5000, 1);
    const std::vector<float> all = layer.Run(x).output;
    for (const int tokens : {1, 2, 9, 100}) {
      for (const int first : {0, 1234, 5000 - tokens}) {
        EXPECT_TRUE(SameBits(layer.Run(RowsOf(x, spec.hidden_size, first, tokens)).output,
                             RowsOf(all, spec.hidden_size, first, tokens)))
            << tokens << " tokens from " << first;
      }
    }
  }
}

// With one expert, T is the number of its rows, so this passes through every width of every tile,
// and every switch between kernels.
TEST_P(Invariance, NoBatchSizeIsSpecial) {
  const LayerSpec spec = {.hidden_size = 136, .expert_width = 200, .num_experts = 1, .top_k = 1};
  LoadedLayer layer(NewBackend(), spec, 330);
  const std::vector<float> x = RandomTokens(spec, 330, 2);
  const std::vector<float> all = layer.Run(x).output;
  for (int tokens = 1; tokens < 330; ++tokens) {
    ASSERT_TRUE(SameBits(layer.Run(RowsOf(x, 136, 0, tokens)).output, RowsOf(all, 136, 0, tokens)))
        << tokens;
  }
}

TEST_P(Invariance, SegmentsConvertTheirOwnTypes) {
  LoadedLayer layer(NewBackend(), kRaggedSpec, 150);
  std::vector<float> x = RandomTokens(kRaggedSpec, 150, 3);
  RoundTo(DType::kF16, x);  // Now every input type holds it.
  std::vector<float> expected = layer.Run(x).output;
  const LoadedLayer::Form form = {
      .tokens_per_segment = 2,
      .input_types = {DType::kBF16, DType::kF16, DType::kF32},
      .output_types = {DType::kF32, DType::kBF16, DType::kF16, DType::kF32}};
  for (std::int64_t t = 0; t < 150; ++t) {
    RoundTo(form.output_types[t / 2 % 4], std::span(expected).subspan(t * kHidden, kHidden));
  }
  EXPECT_TRUE(SameBits(layer.Run(x, form).output, expected));
}

TEST_P(Invariance, InputsAreRoundedToTheComputeType) {
  LoadedLayer layer(NewBackend(), kRaggedSpec, 4);
  std::vector<float> x = RandomTokens(kRaggedSpec, 4, 4);
  const std::vector<float> expected = layer.Run(x).output;
  for (float& value : x) value *= 1.0005F;
  EXPECT_TRUE(SameBits(layer.Run(x).output, expected));
}

TEST_P(Invariance, TheRoutersOwnRoutesGiveTheSameBits) {
  LoadedLayer layer(NewBackend(), kRaggedSpec, 70);
  const std::vector<float> x = RandomTokens(kRaggedSpec, 70, 5);
  const LoadedLayer::Result routed = layer.Run(x);
  const reference::Routes routes = {3, routed.ids, {routed.weights.begin(), routed.weights.end()}};
  EXPECT_TRUE(
      SameBits(layer.Run(x, {.routes = &routes, .tokens_per_segment = 9}).output, routed.output));
}

TEST_P(Invariance, ANonFiniteRowSpoilsOnlyItself) {
  LoadedLayer layer(NewBackend(), kRaggedSpec, 3);
  std::vector<float> x = RandomTokens(kRaggedSpec, 3, 6);
  const std::vector<float> clean = layer.Run(x).output;
  for (const float poison : {std::nanf(""), std::numeric_limits<float>::infinity()}) {
    x[kHidden + 5] = poison;
    const LoadedLayer::Result result = layer.Run(x);
    const std::set ids(result.ids.begin() + 3, result.ids.begin() + 6);
    EXPECT_THAT(ids, testing::SizeIs(3));
    EXPECT_THAT(ids, testing::Each(testing::AllOf(testing::Ge(0), testing::Lt(12))));
    EXPECT_FALSE(std::isfinite(result.output[kHidden]));
    for (const int t : {0, 2}) {
      EXPECT_TRUE(SameBits(RowsOf(result.output, kHidden, t, 1), RowsOf(clean, kHidden, t, 1)));
    }
  }
}

TEST_P(Invariance, DirtyScratchLeavesNoTrace) {
  LoadedLayer used(NewBackend(), kRaggedSpec, 300);
  used.Run(std::vector(std::size_t{300} * kHidden, std::nanf("")));
  for (const int tokens : {8, 1, 4, 2, 250}) {
    const std::vector<float> x = RandomTokens(kRaggedSpec, tokens, tokens);
    EXPECT_TRUE(
        SameBits(used.Run(x).output, LoadedLayer(NewBackend(), kRaggedSpec, 300).Run(x).output));
  }
}

TEST_P(Invariance, RepeatsFindNoRace) {
  LoadedLayer layer(NewBackend(), kRaggedSpec, 700);
  for (const auto& [tokens, repeats] :
       {std::pair(3, 10'000), std::pair(700, GetParam() == "cpu" ? 20 : 1000)}) {
    const std::array inputs = {RandomTokens(kRaggedSpec, tokens, 7),
                               RandomTokens(kRaggedSpec, tokens, 8)};
    const std::array expected = {layer.Run(inputs[0]).output, layer.Run(inputs[1]).output};
    for (int i = 0; i < repeats; ++i) {
      ASSERT_TRUE(SameBits(layer.Run(inputs[i % 2]).output, expected[i % 2])) << "repeat " << i;
    }
  }
}

TEST(CpuBackend, TheThreadCountChangesNoBit) {
  const std::vector<float> x = RandomTokens(kRaggedSpec, 200, 9);
  EXPECT_TRUE(SameBits(LoadedLayer(cpu::CreateCpuBackend(1), kRaggedSpec, 200).Run(x).output,
                       LoadedLayer(cpu::CreateCpuBackend(5), kRaggedSpec, 200).Run(x).output));
}

}  // namespace
}  // namespace expertd
