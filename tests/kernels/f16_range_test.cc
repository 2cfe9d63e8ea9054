// An F16 layer has FP32's range inside, on every backend.
#include <algorithm>
#include <cmath>

#include "tests/kernels/loaded_layer.h"
#include "tests/support/function_weights.h"

namespace expertd {
namespace {

using F16Range = DeviceTest;
EXPERTD_ON_EVERY_DEVICE(F16Range);

LayerSpec InF16(LayerSpec spec) {
  spec.compute_type = spec.router_type = DType::kF16;
  return spec;
}

// Token t is multiplied by 2 to the power of `exponents` at t, modulo their number.
std::vector<float> ScaledTokens(const LayerSpec& spec, int tokens, std::vector<int> exponents) {
  std::vector<float> x = RandomTokens(spec, tokens, 1);
  for (std::size_t i = 0; i < x.size(); ++i) {
    x[i] = std::ldexp(x[i], exponents[i / spec.hidden_size % exponents.size()]);
  }
  return x;
}

// Gate and up are both 300, so the activation is 90,000. The second expert's output is 86,000.
TEST_P(F16Range, ActivationsAndExpertOutputsMayPass65504) {
  const auto value = [](MatrixId id, int output, int input) {
    if (output > 0 || input > 0) return 0.0F;
    if (id.role != Role::kDown) return 300.0F;
    return id.expert == 0 ? 0x1p-7F : 0.9555664F;
  };
  const LayerSpec spec = InF16({64, 48, 2, 1});
  LoadedLayer layer(NewBackend(), std::make_unique<FunctionWeights>(spec, value), 2);
  std::vector<float> x(128);
  x[0] = x[64] = 1;
  const std::vector y = layer.Run(x, {.top_k = 1, .ids = {0, 1}, .weights = {1, 0.25}}).output;
  EXPECT_NEAR(y[0], 90'000.0 / 128, 3);
  EXPECT_NEAR(y[64], 86'000.0 / 4, 100);
}

// On a GPU these batch sizes take each kind of tile in turn.
TEST_P(F16Range, HugeAndTinyRowsPassThroughEveryMatrix) {
  LayerSpec plain = InF16(kRaggedSpec);
  plain.router = {.input_norm = {true, 1e-30F}};
  LayerSpec shared = plain;
  shared.router.separate_input = true;
  shared.shared_width = 72;
  shared.weight_on_input = true;
  LayerSpec latent = shared;
  latent.latent_size = 200;
  for (const LayerSpec& spec : {plain, shared, latent}) {
    LoadedLayer layer(NewBackend(), spec, 700);
    const std::vector<float> x = ScaledTokens(spec, 700, {20, -30, 0, 40, 9});
    const std::vector<float> all = layer.Run(x).output;
    for (const int tokens : {5, 40, 300}) {
      const auto some = RowsOf(x, spec.hidden_size, 0, tokens);
      EXPECT_TRUE(SameBits(layer.Run(some).output, RowsOf(all, spec.hidden_size, 0, tokens)));
    }
    EXPECT_THAT(layer.Check(RowsOf(x, spec.hidden_size, 0, 40)), IsOk());
  }
}

// One rounding to BF16 anywhere would give an error of 0.0017.
TEST_P(F16Range, TheRangeCostsNoPrecision) {
  LayerSpec spec = InF16(kRaggedSpec);
  spec.shared_width = 72;
  spec.latent_size = 200;
  spec.latent_norm = spec.output_norm = {true, 1e-6F};
  const auto source = CreateDemoWeights(spec, 1);
  LoadedLayer layer(NewBackend(), spec, 300);
  for (const int tokens : {3, 300}) {
    const std::vector<float> x = RandomTokens(spec, tokens, 1);
    const LoadedLayer::Result result = layer.Run(x);
    EXPECT_LT(reference::CompareLayer({*source, 0}, x, result.ids, result.output).value(), 0.001);
  }
}

TEST_P(F16Range, RowsOfAnyWidthAreScaledByTheirLargestValue) {
  LayerSpec normed = InF16({kMaxHiddenSize, 8, 2, 1});
  normed.output_norm = {true, 1e-6F};
  for (const LayerSpec& spec : {normed, InF16({64, 20'000, 2, 1})}) {
    std::vector<float> x = ScaledTokens(spec, 2, {10});
    x.back() = 0x1p24F;
    const Form routes = {.top_k = 1, .ids = {1, 0}, .weights = {1, 1}};
    EXPECT_THAT(LoadedLayer(NewBackend(), spec, 2).Check(x, routes), IsOk());
  }
}

TEST_P(F16Range, TheRouterTimesItsGainMayPass65504) {
  LayerSpec spec = InF16(kRaggedSpec);
  spec.router = {.input_norm = {true, 1e-6F, /*has_gain=*/true, /*gain_center=*/0x1p22F},
                 .logit_scale = 0x1p-22F};
  EXPECT_THAT(LoadedLayer(NewBackend(), spec, 30).Check(RandomTokens(spec, 30, 2)), IsOk());
}

TEST_P(F16Range, TheSharedExpertsGateSeesTheTrueInput) {
  LayerSpec spec = InF16(kRaggedSpec);
  spec.shared_width = 72;
  spec.shared_gated = true;
  const Form no_routes = {.top_k = 1, .ids = {-1, -1, -1}, .weights = {1, 1, 1}};
  EXPECT_THAT(LoadedLayer(NewBackend(), spec, 3).Check(ScaledTokens(spec, 3, {0, -30}), no_routes),
              IsOk());
}

// F16's largest number lies beside its smallest, or beside one that BF16 would round to 1.
TEST_P(F16Range, F16InputsReachTheRouterExactly) {
  const auto value = [](MatrixId id, int output, int input) {
    return id.role == Role::kRouter && input == output + 1 ? 1.0F : 0.0F;
  };
  const LayerSpec spec = InF16({4, 8, 2, 1, {.scoring = Scoring::kGiven}});
  LoadedLayer layer(NewBackend(), std::make_unique<FunctionWeights>(spec, value), 2);
  const std::vector<float> x = {65504, 0, 0x1p-24F, 0, /**/ 65504, 1, 1 + 0x1p-10F, 0};
  const LoadedLayer::Result result = layer.Run(x, {.input_types = {DType::kF16}});
  EXPECT_THAT(result.ids, testing::ElementsAre(1, 1));
  EXPECT_THAT(result.weights, testing::ElementsAre(0x1p-24F, 1 + 0x1p-10F));
}

}  // namespace
}  // namespace expertd
