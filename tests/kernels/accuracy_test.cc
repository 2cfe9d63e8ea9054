// Every backend against the reference.
#include <cmath>
#include <random>

#include "tests/kernels/loaded_layer.h"
#include "tests/support/fake_backend.h"
#include "tests/support/function_weights.h"

namespace expertd {
namespace {

using testing::Each;
using testing::ElementsAre;

using Accuracy = DeviceTest;
EXPERTD_ON_EVERY_DEVICE(Accuracy);

// Experts that give each token something, under a router that the test chooses.
std::unique_ptr<WeightSource> WithRouter(const LayerSpec& spec,
                                         const std::function<float(int expert)>& row) {
  return std::make_unique<FunctionWeights>(spec, [row](MatrixId id, int output, int input) {
    return id.role == Role::kRouter ? row(output)
                                    : static_cast<float>((id.expert + output + input) % 5 + 1) / 64;
  });
}

TEST_P(Accuracy, RandomLayersMatchTheReference) {
  std::mt19937 random(7);  // NOLINT(cert-msc32-c,cert-msc51-cpp): seeded on purpose.
  const auto draw = [&](int least, int most) {
    return least + static_cast<int>(random() % (most - least + 1));
  };
  for (int trial = 0; trial < 40; ++trial) {
    LayerSpec spec = {.hidden_size = draw(16, 600),
                      .expert_width = draw(16, 300),
                      .num_experts = draw(1, 40),
                      .renormalize = draw(0, 1) == 1,
                      .compute_type = draw(0, 1) == 1 ? DType::kF16 : DType::kBF16};
    spec.top_k = draw(1, std::min(spec.num_experts, trial % 8 == 0 ? kMaxTopK : 4));
    spec.router_type = draw(0, 2) == 0 ? DType::kF32 : spec.compute_type;
    const int tokens = draw(1, trial % 4 == 1 ? 400 : 40);
    SCOPED_TRACE(testing::Message() << "trial " << trial);
    EXPECT_THAT(LoadedLayer(NewBackend(), spec, tokens).Check(RandomTokens(spec, tokens, trial)),
                IsOk());
  }
}

TEST_P(Accuracy, LongReductionsMatchTheReference) {
  for (const LayerSpec& spec :
       {LayerSpec{.hidden_size = kMaxHiddenSize, .expert_width = 64, .num_experts = 4, .top_k = 2},
        LayerSpec{.hidden_size = 64, .expert_width = 14336, .num_experts = 4, .top_k = 2}}) {
    EXPECT_THAT(LoadedLayer(NewBackend(), spec, 5).Check(RandomTokens(spec, 5, 1)), IsOk());
  }
}

TEST_P(Accuracy, AnyNumberOfExpertsWorksUpToTheLast) {
  for (const int experts : {1, 3, 60, 129, 257, 384, 385, kMaxExperts}) {
    SCOPED_TRACE(experts);
    const LayerSpec spec = {.hidden_size = 64,
                            .expert_width = 32,
                            .num_experts = experts,
                            .top_k = std::min(experts, 6)};
    LoadedLayer layer(NewBackend(), spec, 300);
    EXPECT_THAT(layer.Check(RandomTokens(spec, 300, 2)), IsOk());
    EXPECT_THAT(
        layer.Check(RandomTokens(spec, 1, 3), {.top_k = 1, .ids = {experts - 1}, .weights = {1}}),
        IsOk());
  }
}

TEST_P(Accuracy, TiesGoToTheLowestIds) {
  const LayerSpec spec = {.hidden_size = 32, .expert_width = 16, .num_experts = 384, .top_k = 6};
  LoadedLayer layer(NewBackend(), WithRouter(spec, [](int) { return 0.0F; }), 1);
  const LoadedLayer::Result result = layer.Run(RandomTokens(spec, 1, 4));
  EXPECT_THAT(result.ids, ElementsAre(0, 1, 2, 3, 4, 5));
  EXPECT_THAT(result.weights, Each(testing::FloatEq(1.0F / 384)));
}

TEST_P(Accuracy, AnF32RouterIsNotRounded) {
  for (const DType compute_type : {DType::kBF16, DType::kF16}) {
    const LayerSpec spec = {.hidden_size = 1,
                            .expert_width = 16,
                            .num_experts = 4,
                            .top_k = 2,
                            .compute_type = compute_type,
                            .router_type = DType::kF32};
    const auto row = [](int expert) { return 1.337F + 0x1p-21F * static_cast<float>(expert); };
    EXPECT_THAT(LoadedLayer(NewBackend(), WithRouter(spec, row), 1).Run(std::vector<float>{1}).ids,
                ElementsAre(3, 2));
  }
}

TEST_P(Accuracy, LargeInputsDoNotOverflowTheActivation) {
  std::vector<float> x = RandomTokens(kRaggedSpec, 4, 5);
  for (float& value : x) value *= 256;
  EXPECT_THAT(LoadedLayer(NewBackend(), kRaggedSpec, 4).Check(x), IsOk());
}

TEST_P(Accuracy, EverySlotOfACallersRoutesCounts) {
  LoadedLayer layer(NewBackend(), kRaggedSpec, 32);
  const double nan = std::nan("");  // The weight of a route to no expert is never used.
  const reference::Routes routes = {.top_k = 4,
                                    .ids = {3, 3, 3, 5, -1, 2, -1, 11, -1, -1, -1, -1},
                                    .weights = {1, 0.5, 2, -1, nan, 3, 1, 0.25, 1, nan, 1, 1}};
  EXPECT_THAT(layer.Check(RandomTokens(kRaggedSpec, 3, 6), routes), IsOk());
  EXPECT_THAT(
      layer.Check(RandomTokens(kRaggedSpec, 1, 6), {.top_k = 1, .ids = {-1}, .weights = {1}}),
      IsOk());
  const reference::Routes widest = {kMaxTopK, std::vector<std::int32_t>(96, 11),
                                    std::vector(96, 0.5)};
  EXPECT_THAT(layer.Check(RandomTokens(kRaggedSpec, 3, 7), widest), IsOk());
}

TEST_P(Accuracy, TheLastExpertCanTakeEveryRow) {
  const LayerSpec spec = {.hidden_size = 72, .expert_width = 40, .num_experts = 5, .top_k = 1};
  for (const int rows : {1, 64, 65, 127, 129, 241, 320, 321, 1024}) {
    SCOPED_TRACE(rows);
    const reference::Routes routes = {1, std::vector<std::int32_t>(rows, 4),
                                      std::vector(rows, 1.0)};
    EXPECT_THAT(LoadedLayer(NewBackend(), spec, rows).Check(RandomTokens(spec, rows, 8), routes),
                IsOk());
  }
}

TEST(Load, RefusesWhatDoesNotFitAndSaysWhatWould) {
  const auto source = CreateDemoWeights(kRaggedSpec, 8);
  const std::span layers = source->layers();
  const auto load = [&](std::span<const int> some) {
    return FakeBackend().Load(*source, some, {}, nullptr);
  };
  EXPECT_THAT(load(layers.subspan(2, 4)), IsOk());
  EXPECT_THAT(
      load(layers.subspan(2, 5)),
      FailsWith(absl::StatusCode::kResourceExhausted,
                "needs 550 bytes (0.0 GB) and 499 bytes (0.0 GB) are free; layers 2-5 would fit"));
}

}  // namespace
}  // namespace expertd
