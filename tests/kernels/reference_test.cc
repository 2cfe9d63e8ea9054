#include "kernels/reference/reference.h"

#include <cmath>
#include <limits>

#include "kernels/reference/compare.h"
#include "tests/support/function_weights.h"
#include "tests/support/matchers.h"

namespace expertd::reference {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;

// Options change this layer.
constexpr LayerSpec kTiny = {.hidden_size = 2, .expert_width = 1, .num_experts = 3, .top_k = 2};

// For x = (1, 0): logit e is e, gate is 1, up is e + 1, and down maps h to (h, -2h). The shared
// expert is expert 0, the projections swap the two elements and double them, and the other tensors
// are 0.5, 1.5 and so on.
FunctionWeights TinyLayer(const LayerSpec& spec) {
  return {spec, [](MatrixId id, int output, int input) {
            const Role role = id.role;
            if (IsVector(role) || role == Role::kSharedWeight) {
              return 0.5F + static_cast<float>(output);
            }
            if (role == Role::kLatentIn || role == Role::kLatentOut) {
              return output == input ? 0.0F : 2.0F;
            }
            if (role == Role::kDown || role == Role::kSharedDown) return output == 0 ? 1.0F : -2.0F;
            if (input == 1) return 0.25F;
            if (role == Role::kRouter) return static_cast<float>(output);
            return role == Role::kGate ? 1.0F : static_cast<float>(id.expert + 1);
          }};
}

std::vector<double> RunTiny(const std::function<void(LayerSpec&)>& change) {
  LayerSpec spec = kTiny;
  change(spec);
  const FunctionWeights source = TinyLayer(spec);
  const Layer layer = {source};
  const std::vector<float> x = {1, 0};
  const std::vector<double> logits = Logits(layer, x).value();
  return Output(layer, x, Weigh(layer, logits, Choose(layer, logits).value().ids).value()).value();
}

auto IsNear(double first, double second) {
  return ElementsAre(DoubleNear(first, 2e-5), DoubleNear(second, 4e-5));
}

auto IsDownOf(double h) { return IsNear(h, -2 * h); }

// silu(1) = sigmoid(1) = 0.731059, and softmax(0, 1, 2) = (0.090031, 0.244728, 0.665241).
constexpr double kSilu = 0.731059;
constexpr double kUps = 3 * 0.665241 + 2 * 0.244728;

TEST(Reference, MatchesWorkedExamplesOfRouting) {
  EXPECT_THAT(RunTiny([](LayerSpec&) {}), IsDownOf(kSilu * kUps));
  EXPECT_THAT(RunTiny([](LayerSpec& s) {
                s.router = {.renormalize = true, .epsilon = 0.090031F, .scale = 2};
              }),
              IsDownOf(2 * kSilu * kUps));
  EXPECT_THAT(RunTiny([](LayerSpec& s) { s.router.scoring = Scoring::kSigmoid; }),
              IsDownOf(kSilu * (3 * 0.880797 + 2 * 0.731059)));
  // The logits are 0.5, 1.5 - 3 and 2.5 - 6.
  EXPECT_THAT(RunTiny([](LayerSpec& s) {
                s.router = {.logit_scale = -3, .has_bias = true, .scoring = Scoring::kGiven};
              }),
              IsDownOf(kSilu * (1 * 0.5 + 2 * -1.5)));
  // The scores are 0, -0.5 and -1, and the keys 0.5, 1 and 1.5.
  EXPECT_THAT(RunTiny([](LayerSpec& s) {
                s.router = {.logit_scale = -0.5F,
                            .scoring = Scoring::kGiven,
                            .has_selection_bias = true,
                            .has_expert_scales = true};
              }),
              IsDownOf(kSilu * (3 * -1 * 2.5 + 2 * -0.5 * 1.5)));
  // r is (1, 0) / sqrt(0.5 + 3.5) times the gain of 1.5.
  EXPECT_THAT(RunTiny([](LayerSpec& s) {
                s.router = {.input_norm = {true, 3.5F, true, 1}, .scoring = Scoring::kGiven};
              }),
              IsDownOf(kSilu * (3 * 1.5 + 2 * 0.75)));
}

TEST(Reference, MatchesWorkedExamplesOfActivations) {
  for (const auto& [function, at_one] : {std::pair(Function::kGeluTanh, 0.841192),
                                         {Function::kGeluErf, 0.841345},
                                         {Function::kRelu, 1},
                                         {Function::kSigmoid, 0.731059},
                                         {Function::kTanh, 0.761594}}) {
    EXPECT_THAT(RunTiny([f = function](LayerSpec& s) { s.activation = {f}; }),
                IsDownOf(at_one * kUps));
  }
  EXPECT_THAT(RunTiny([](LayerSpec& s) { s.activation = {Function::kReluSquared, false}; }),
              IsDownOf(9 * 0.665241 + 4 * 0.244728));
  // Both gate and up are clamped to 0.5.
  EXPECT_THAT(
      RunTiny([](LayerSpec& s) { s.activation = {Function::kClampedSilu, true, 0.5F, 2, 1}; }),
      IsDownOf(0.5 * 0.731059 * 1.5 * 0.909969));
  EXPECT_THAT(RunTiny([](LayerSpec& s) { s.activation = {Function::kCappedSilu, true, 0.5F}; }),
              IsDownOf(0.5 * 0.5 * 0.909969));
}

TEST(Reference, MatchesWorkedExamplesOfExpertForms) {
  const auto relu = [](const auto& change) {
    return RunTiny([&](LayerSpec& s) {
      s.activation = {Function::kRelu};
      s.router.scoring = Scoring::kGiven;  // Experts 2 and 1 have the weights 2 and 1.
      change(s);
    });
  };
  // h is 1.5 * 3.5 and 1.5 * 2.5.
  EXPECT_THAT(relu([](LayerSpec& s) { s.has_biases = true; }),
              IsNear(14.25 + 3 * 0.5, -28.5 + 3 * 1.5));
  EXPECT_THAT(relu([](LayerSpec& s) { s.weight_on_input = true; }), IsDownOf(2 * 6 + 1 * 2));
  EXPECT_THAT(relu([](LayerSpec& s) { s.shared_width = 1; }), IsDownOf(8 + 1));
  EXPECT_THAT(relu([](LayerSpec& s) { s.shared_width = 1, s.shared_gated = true; }),
              IsDownOf(8 + 0.622459));
  // v is (0, 2), so every h is 0.25. Its norm gives (0, 2) / sqrt(2 + 7) * 1.5, and h = 1 / 16.
  EXPECT_THAT(relu([](LayerSpec& s) { s.latent_size = 2; }), IsNear(-3, 1.5));
  EXPECT_THAT(relu([](LayerSpec& s) { s.latent_size = 2, s.latent_norm = {true, 7, true}; }),
              IsNear(-0.75, 0.375));
  // N(1, -2) = (0.632456, -1.264911). With the gain (1.5, 2.5) first, N(1.5, -5) = (0.406371,
  // -1.354571).
  constexpr Norm kNorm = {true, 1e-9F, true, 1};
  EXPECT_THAT(relu([&](LayerSpec& s) { s.output_norm = kNorm; }),
              IsNear(3 * 1.5 * 0.632456, 3 * 2.5 * -1.264911));
  EXPECT_THAT(relu([&](LayerSpec& s) { s.output_norm = kNorm, s.gain_before_output_norm = true; }),
              IsNear(3 * 0.406371, 3 * -1.354571));
}

TEST(Reference, ChoosesWithinTheBestGroupsAndGivesTiesToTheLowestId) {
  const auto choose = [](const RouterSpec& router) {
    return Choose({TinyLayer({2, 1, 6, 2, router})}, std::vector<double>{1, 9, 6, 6, 9, 0})
        .value()
        .ids;
  };
  EXPECT_THAT(choose({}), ElementsAre(1, 4));
  EXPECT_THAT(choose({.groups = 3, .kept_groups = 1}), ElementsAre(1, 0));
  EXPECT_THAT(choose({.scoring = Scoring::kGiven,
                      .groups = 3,
                      .kept_groups = 1,
                      .group_score = GroupScore::kTopTwoSum}),
              ElementsAre(2, 3));
}

TEST(CompareRows, CatchesOneBadRowAmongMany) {
  const std::vector<double> expected(4000, 1.0);
  std::vector<float> actual(4000, 1.01F);
  EXPECT_NEAR(CompareRows(actual, expected, 4).value(), 0.01, 1e-6);
  for (const float fault : {1.05F, std::nanf(""), std::numeric_limits<float>::infinity()}) {
    actual[2001] = fault;
    EXPECT_THAT(CompareRows(actual, expected, 4), IsInvalid("row 500"));
  }
  EXPECT_THAT(CompareRows(std::span(actual).first(8), expected, 4), IsInvalid("8 values"));
}

TEST(CompareRows, WantsExactZerosWhereTheReferenceHasThem) {
  EXPECT_THAT(CompareRows(std::vector<float>{0, 0}, std::vector<double>{0, 0}, 2), IsOk());
  EXPECT_THAT(CompareRows(std::vector<float>{0, 1e-20F}, std::vector<double>{0, 0}, 2),
              IsInvalid("row 0"));
}

TEST(CompareLayer, CatchesAWrongChoiceOfExperts) {
  const auto compare = [](const std::vector<std::int32_t>& ids) {
    return CompareLayer({TinyLayer(kTiny)}, std::vector<float>{1, 0}, ids,
                        std::vector{1.82F, -3.63F});
  };
  EXPECT_THAT(compare({2, 1}), IsOk());
  EXPECT_THAT(compare({2, 0}), IsInvalid("chose expert 0"));
  EXPECT_THAT(compare({2, 2}), IsInvalid("chose expert 2"));
  EXPECT_THAT(compare({2, 3}), IsInvalid("chose expert 3"));
}

}  // namespace
}  // namespace expertd::reference
