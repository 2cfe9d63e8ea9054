// Every backend against the reference.
#include <algorithm>
#include <cmath>
#include <random>

#include "tests/kernels/loaded_layer.h"
#include "tests/support/fake_backend.h"
#include "tests/support/function_weights.h"

namespace expertd {
namespace {

using testing::Each;

using Accuracy = DeviceTest;
EXPERTD_ON_EVERY_DEVICE(Accuracy);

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

TEST_P(Accuracy, EveryActivationWorksWithAndWithoutAGate) {
  for (int number = 0; number <= static_cast<int>(kLastFunction); ++number) {
    for (const bool gated : {true, false}) {
      LayerSpec spec = kRaggedSpec;
      spec.activation = {static_cast<Function>(number), gated};
      if (spec.activation.clamps()) {
        spec.activation = {spec.activation.function, true, 0.7F, 2, 0.5F};
      }
      EXPECT_THAT(LoadedLayer(NewBackend(), spec, 9).Check(RandomTokens(spec, 9, 1)), IsOk())
          << "function " << number << (gated ? ", gated" : "");
    }
  }
}

TEST_P(Accuracy, ClampsHoldAtEveryBatchSize) {
  LayerSpec spec = kBlockedSpec;
  spec.activation = kClampedSwiglu;
  spec.has_biases = true;
  for (const Format format : Bf16LayerFormats()) {
    LoadedLayer layer(NewBackend(), spec, 300, format);
    for (const int tokens : {1, 300}) {
      std::vector<float> x = RandomTokens(spec, tokens, 5);
      for (float& value : x) value *= 64;  // And so gate and up.
      EXPECT_THAT(layer.Check(x, {}, /*same_rounding=*/true), IsOk());
    }
  }
}

TEST_P(Accuracy, TheScaleAppliesOnceAndNotToTheSharedExpert) {
  LayerSpec one = kRaggedSpec;
  one.top_k = 1;
  one.router = {.renormalize = true, .scale = 1.5F};
  LayerSpec shared = kRaggedSpec;
  shared.router.scale = 2.5F;
  shared.shared_width = 72;
  for (const LayerSpec& spec : {one, shared}) {
    LoadedLayer layer(NewBackend(), spec, 700);
    for (const int tokens : {1, 700}) {
      EXPECT_THAT(layer.Check(RandomTokens(spec, tokens, 5)), IsOk());
    }
  }
}

TEST_P(Accuracy, TheSharedExpertMayHaveItsOwnActivationAndScale) {
  LayerSpec spec = kBlockedSpec;
  spec.activation = {.function = Function::kSitu, .limit = 0.7F, .up_limit = 1.5F};
  spec.shared_width = 96;
  spec.shared_scale = 0.5F;
  spec.has_shared_activation = true;
  spec.shared_activation = {.function = Function::kCappedSilu, .limit = 0.5F};
  for (const Format format : Bf16LayerFormats()) {
    spec.shared_gated = !spec.shared_gated;
    LoadedLayer layer(NewBackend(), spec, 300, format);
    for (const int tokens : {1, 300}) {
      EXPECT_THAT(layer.Check(RandomTokens(spec, tokens, 5), {}, /*same_rounding=*/true), IsOk())
          << tokens << " tokens of " << FormatName(format);
    }
  }
}

TEST_P(Accuracy, TheSumMayHaveANorm) {
  LayerSpec spec = kRaggedSpec;
  spec.latent_size = 200;
  spec.sum_norm = {.enabled = true, .epsilon = 0.01F, .has_gain = true, .gain_center = 0.5F};
  for (const DType type : {DType::kBF16, DType::kF16}) {
    spec.compute_type = spec.router_type = type;
    LoadedLayer layer(NewBackend(), spec, 300);
    for (const int tokens : {1, 300}) {
      EXPECT_THAT(layer.Check(RandomTokens(spec, tokens, 5)), IsOk());
    }
  }
}

TEST_P(Accuracy, RareScoresAndKeysMatchTheReference) {
  constexpr Scoring kSigmoid = Scoring::kSigmoid;
  const std::vector<RouterSpec> routers = {
      {.logit_scale = 8, .scoring = Scoring::kSqrtSoftplus},
      {.scoring = Scoring::kSqrtSoftplus, .has_selection_bias = true, .renormalize = true},
      {.scoring = kSigmoid, .logit_cap = 1.5F},
      {.scoring = kSigmoid, .logit_cap = 1.5F, .has_selection_bias = true},
      {.logit_scale = 0.02F,
       .scoring = kSigmoid,
       .has_selection_bias = true,
       .bias_on_logits = true},
      {.has_selection_bias = true, .renormalize = true, .min_sum = 0.2F}};
  for (const RouterSpec& router : routers) {
    for (const int experts : {60, 257}) {
      const LayerSpec spec = {64, 32, experts, 3, router};
      LoadedLayer layer(NewBackend(), spec, 300);
      for (const int tokens : {2, 300}) {
        EXPECT_THAT(layer.Check(RandomTokens(spec, tokens, 5)), IsOk())
            << "router " << &router - routers.data() << ", " << experts << " experts";
      }
    }
  }
}

TEST_P(Accuracy, ALayerFollowsItsOverride) {
  LayerSpec spec = kRaggedSpec;
  spec.router.has_selection_bias = true;
  spec.shared_width = 72;
  const auto value = [](MatrixId id, int output, int input) {
    return std::sin(static_cast<float>(output * input + 7 * id.expert + output + 1)) / 8;
  };
  const LayerOverride own = {.activation = Activation{Function::kCappedSilu, true, 0.5F},
                             .shared_activation = Activation{Function::kRelu},
                             .routed_by_caller = true};
  const Form routes = {.top_k = 1, .ids = {3, 11}, .weights = {1, 0.5}};
  const std::vector<float> x = RandomTokens(spec, 2, 5);
  const auto run = [&](const LayerSpec& common, const LayerOverrides& overrides) {
    return LoadedLayer(NewBackend(), std::make_unique<FunctionWeights>(common, value, overrides), 2)
        .Run(x, routes)
        .output;
  };
  const std::vector<float> overridden = run(spec, {{0, own}});
  EXPECT_EQ(overridden, run(SpecOfLayer(spec, {{0, own}}, 0), {}));
  EXPECT_NE(overridden, run(spec, {{1, own}}));
}

TEST_P(Accuracy, ExpertShardsAddUpToTheWhole) {
  LayerSpec spec = kRaggedSpec;
  spec.shared_width = 40;
  const std::vector<float> x = RandomTokens(spec, 50, 6);
  std::vector<double> sum(x.size());
  for (const ExpertRange experts : {ExpertRange{0, 5}, ExpertRange{5, 6}, ExpertRange{11, 1}}) {
    LoadedLayer shard(NewBackend(), CreateDemoWeights(spec, 1), 50, experts);
    EXPECT_THAT(shard.Check(x), IsOk());
    std::ranges::transform(sum, shard.Run(x).output, sum.begin(), std::plus());
    if (experts.first == 0) continue;
    const Form elsewhere = {.top_k = 1, .ids = {0}, .weights = {1}};
    EXPECT_THAT(shard.Run(RowsOf(x, spec.hidden_size, 0, 1), elsewhere).output, Each(0));
  }
  EXPECT_THAT(reference::CompareRows(LoadedLayer(NewBackend(), spec, 50).Run(x).output, sum,
                                     spec.hidden_size, 1e-6),
              IsOk());
}

// The scratch rows that masked routes would have had hold NaN.
TEST_P(Accuracy, TheOutputNormNeverReadsAMaskedRoute) {
  const Form routes = {.top_k = 3,
                       .ids = {4, -1, 0, /**/ -1, -1, -1, /**/ 1, 0, 11, /**/ 7, 7, 9},
                       .weights = {0.5, 1, 1, 1, 1, 1, 1, 1, 1, 2, -1, 0.25}};
  for (const int hidden : {72, 4104, kMaxHiddenSize}) {
    for (const int options : {0, 1, 2}) {
      LayerSpec spec = {hidden, 24, 12, 3};
      spec.output_norm = {true, 0.01F, /*has_gain=*/options > 0, options == 2 ? 1.0F : 0.0F};
      spec.gain_before_output_norm = options == 2;
      LoadedLayer layer(NewBackend(), CreateDemoWeights(spec, 1), 40, ExpertRange{2, 8});
      layer.Run(std::vector(std::size_t{40} * hidden, std::nanf("")),
                {.top_k = 1, .ids = std::vector(40, 2), .weights = std::vector(40, 1.0F)});
      EXPECT_THAT(layer.Check(RandomTokens(spec, 4, 7), routes), IsOk())
          << hidden << " " << options;
    }
  }
}

// Output e of a token is the sum of its weights on expert e times its own number, exactly.
TEST_P(Accuracy, EverySlotReachesItsOwnExpertOnce) {
  constexpr int kExperts = 8;
  const LayerSpec spec = {kExperts, 1, kExperts, 4, {}, {Function::kRelu, /*gated=*/false}};
  const auto value = [](MatrixId id, int output, int input) {
    return (id.role == Role::kDown ? output == id.expert : input == 0) ? 1.0F : 0.0F;
  };
  LoadedLayer layer(NewBackend(), std::make_unique<FunctionWeights>(spec, value), 256);
  for (const std::array<int, kExperts + 1> counts :
       {std::array{3, 0, 1, 0, 0, 7, 8, 9, 0}, std::array{6, 63, 0, 64, 65, 0, 1, 1, 0},
        std::array{19, 0, 159, 160, 161, 1, 321, 0, 203}}) {
    Form form = {.top_k = 4};
    for (int id = kNoExpert; id < kExperts; ++id) {
      form.ids.insert(form.ids.end(), counts[id + 1], id);
    }
    std::ranges::shuffle(form.ids, std::mt19937(counts[0]));
    std::vector<float> x(form.ids.size() / 4 * kExperts);
    std::vector<float> expected(x.size());
    for (int slot = 0; slot < std::ssize(form.ids); ++slot) {
      const std::size_t t = slot / 4;
      const float weight = form.weights.emplace_back(1 << slot % 4);
      const float number = x[t * kExperts] = static_cast<float>(t + 1);
      if (form.ids[slot] != kNoExpert) expected[t * kExperts + form.ids[slot]] += weight * number;
    }
    EXPECT_EQ(layer.Run(x, form).output, expected);
  }
}

TEST_P(Accuracy, LargeInputsDoNotOverflowTheActivation) {
  std::vector<float> x = RandomTokens(kRaggedSpec, 4, 5);
  for (float& value : x) value *= 256;
  EXPECT_THAT(LoadedLayer(NewBackend(), kRaggedSpec, 4).Check(x), IsOk());
}

TEST_P(Accuracy, EverySlotOfACallersRoutesCounts) {
  LoadedLayer layer(NewBackend(), kRaggedSpec, 32);
  const float nan = std::nanf("");  // The weight of a route to no expert is never used.
  const Form routes = {.top_k = 4,
                       .ids = {3, 3, 3, 5, -1, 2, -1, 11, -1, -1, -1, -1},
                       .weights = {1, 0.5, 2, -1, nan, 3, 1, 0.25, 1, nan, 1, 1}};
  EXPECT_THAT(layer.Check(RandomTokens(kRaggedSpec, 3, 6), routes), IsOk());
  EXPECT_THAT(
      layer.Check(RandomTokens(kRaggedSpec, 1, 6), {.top_k = 1, .ids = {-1}, .weights = {1}}),
      IsOk());
  const Form widest = {
      .top_k = kMaxTopK, .ids = std::vector(96, 11), .weights = std::vector(96, 0.5F)};
  EXPECT_THAT(layer.Check(RandomTokens(kRaggedSpec, 3, 7), widest), IsOk());
}

TEST_P(Accuracy, TheLastExpertCanTakeEveryRow) {
  const LayerSpec spec = {.hidden_size = 288, .expert_width = 352, .num_experts = 5, .top_k = 1};
  for (const Format format : {Format::kBf16, Format::kFp8Block, Format::kMxfp4}) {
    for (const int rows : {1, 33, 65, 127, 129, 241, 321, 1024}) {
      const Form routes = {
          .top_k = 1, .ids = std::vector(rows, 4), .weights = std::vector(rows, 1.0F)};
      EXPECT_THAT(
          LoadedLayer(NewBackend(), spec, rows, format).Check(RandomTokens(spec, rows, 8), routes),
          IsOk())
          << rows << " rows of " << FormatName(format);
    }
  }
}

TEST(Load, RefusesWhatDoesNotFitAndSaysWhatWould) {
  const auto source = CreateDemoWeights(kRaggedSpec, 8);
  const std::span layers = source->layers();
  const auto load = [&](std::span<const int> some) {
    return FakeBackend().Load(*source, {*source, some, 1}, nullptr);
  };
  EXPECT_THAT(load(layers.subspan(2, 4)), IsOk());
  EXPECT_THAT(
      load(layers.subspan(2, 5)),
      FailsWith(absl::StatusCode::kResourceExhausted,
                "needs 550 bytes (0.0 GB) and 499 bytes (0.0 GB) are free; layers 2-5 would fit"));
}

TEST(Load, StopsOnceLayersHaveGrownTooMuchAndExpectsTheRestToGrowAlike) {
  const auto source = CreateDemoWeights(kRaggedSpec, 4);
  const auto load = [&](FakeBackend& backend, int layers) {
    backend.GrowLayersBy(30);
    return backend.Load(*source, {*source, std::span(source->layers()).first(layers), 1}, nullptr);
  };
  FakeBackend too_small;
  EXPECT_THAT(load(too_small, 4),
              FailsWith(absl::StatusCode::kResourceExhausted,
                        "at least 510 bytes (0.0 GB) and 499 bytes (0.0 GB) are free; layers 0-2"));
  FakeBackend enough;
  EXPECT_THAT(load(enough, 3), IsOk());
  EXPECT_EQ(enough.footprint().weights(), 390);
}

}  // namespace
}  // namespace expertd
