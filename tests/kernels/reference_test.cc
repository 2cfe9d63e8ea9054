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

// For x = (1, 0): logit e is e, gate is 1, up is e + 1, and down maps h to (h, -2h).
FunctionWeights TinyLayer(bool renormalize) {
  return {{.hidden_size = 2,
           .expert_width = 1,
           .num_experts = 3,
           .top_k = 2,
           .renormalize = renormalize},
          [](MatrixId id, int output, int input) {
            if (id.role == Role::kDown) return output == 0 ? 1.0F : -2.0F;
            if (input == 1) return 7.0F;
            if (id.role == Role::kRouter) return static_cast<float>(output);
            return id.role == Role::kGate ? 1.0F : static_cast<float>(id.expert + 1);
          }};
}

std::vector<double> RunTinyLayer(bool renormalize) {
  const FunctionWeights layer = TinyLayer(renormalize);
  const std::vector<float> x = {1, 0};
  const std::vector<double> logits = Logits(layer, 0, x).value();
  return Experts(layer, 0, x, Weigh(layer.spec(), logits, Choose(layer.spec(), logits))).value();
}

TEST(Reference, MatchesAWorkedExample) {
  // silu(1) = 0.731059. softmax(0, 1, 2) = (0.090031, 0.244728, 0.665241), so the sum is
  // 0.731059 * (3 * 0.665241 + 2 * 0.244728), and renormalising divides it by 0.909969.
  EXPECT_THAT(RunTinyLayer(false),
              ElementsAre(DoubleNear(1.81681, 1e-5), DoubleNear(-3.63362, 1e-5)));
  EXPECT_THAT(RunTinyLayer(true),
              ElementsAre(DoubleNear(1.99656, 1e-5), DoubleNear(-3.99313, 1e-5)));
}

TEST(Reference, GivesATieToTheLowestId) {
  EXPECT_THAT(Choose({.num_experts = 5, .top_k = 3}, std::vector<double>{1, 2, 1, 2, 1}),
              ElementsAre(1, 3, 0));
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
    return CompareLayer(TinyLayer(true), 0, std::vector<float>{1, 0}, ids,
                        std::vector<float>{2, -4});
  };
  EXPECT_THAT(compare({2, 1}), IsOk());
  EXPECT_THAT(compare({2, 0}), IsInvalid("chose expert 0"));
  EXPECT_THAT(compare({2, 2}), IsInvalid("chose expert 2"));
  EXPECT_THAT(compare({2, 3}), IsInvalid("chose expert 3"));
}

}  // namespace
}  // namespace expertd::reference
