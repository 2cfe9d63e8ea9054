// The choice of experts and their weights, on every backend.
#include <cmath>
#include <limits>
#include <set>

#include "tests/kernels/loaded_layer.h"
#include "tests/support/function_weights.h"

namespace expertd {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatEq;

class Routing : public DeviceTest {
 protected:
  // Router row e is `row(e)` throughout, and every selection bias is `bias`.
  static LoadedLayer Layer(
      const LayerSpec& spec, float bias = 0,
      const std::function<float(int)>& row = [](int) { return 0.0F; }) {
    const auto value = [=](MatrixId id, int output, int input) {
      if (id.role == Role::kSelectionBias) return bias;
      return id.role == Role::kRouter
                 ? row(output)
                 : static_cast<float>((id.expert + output + input) % 5 + 1) / 64;
    };
    return {NewBackend(), std::make_unique<FunctionWeights>(spec, value), 4};
  }

  static LoadedLayer::Result Route(const RouterSpec& router, int top_k,
                                   const std::vector<float>& logits, float bias = 0) {
    const LayerSpec spec = {1, 8, static_cast<int>(logits.size()), top_k, router};
    return Layer(spec, bias).Run(std::vector{1.0F}, {.logits = logits});
  }
};
EXPERTD_ON_EVERY_DEVICE(Routing);

constexpr RouterSpec Grouped(int groups, int kept, GroupScore score) {
  return {.scoring = Scoring::kGiven,
          .has_selection_bias = true,
          .groups = groups,
          .kept_groups = kept,
          .group_score = score};
}

TEST_P(Routing, TiesGoToTheLowestIdsAndGroups) {
  for (const RouterSpec& router : {RouterSpec{}, RouterSpec{.groups = 8, .kept_groups = 2}}) {
    const LayerSpec spec = {32, 16, 384, 6, router};
    const LoadedLayer::Result result = Layer(spec).Run(RandomTokens(spec, 1, 4));
    EXPECT_THAT(result.ids, ElementsAre(0, 1, 2, 3, 4, 5));
    EXPECT_THAT(result.weights, Each(FloatEq(1.0F / 384)));
  }
  EXPECT_THAT(Route({}, 2, {-1, -0.0F, 0, -1}).ids, ElementsAre(1, 2));
}

TEST_P(Routing, MaskedGroupsLoseEvenToNegativeKeys) {
  const auto result = Route(Grouped(2, 1, GroupScore::kTopTwoSum), 2,
                            {0.1F, 0.2F, 0.3F, 0.1F, 0.2F, 0.5F, 0.1F, 0.4F}, /*bias=*/-2);
  EXPECT_THAT(result.ids, ElementsAre(5, 7));
  EXPECT_THAT(result.weights, ElementsAre(0.5F, 0.4F));
}

TEST_P(Routing, AGroupScoresItsLargestKeyOrItsTwoLargest) {
  const std::vector<float> scores = {9, 0, 0, /**/ 5, 1, 5, /**/ 6, 3, 3};
  EXPECT_THAT(Route(Grouped(3, 1, GroupScore::kMax), 2, scores).ids, ElementsAre(0, 1));
  EXPECT_THAT(Route(Grouped(3, 1, GroupScore::kTopTwoSum), 2, scores).ids, ElementsAre(3, 5));
  EXPECT_THAT(Route(Grouped(9, 2, GroupScore::kMax), 2, scores).ids, ElementsAre(0, 6));
}

TEST_P(Routing, SaturatedScoresMakeNoTie) {
  const auto result = Route({.scoring = Scoring::kSigmoid}, 2, {40, 60, 50});
  EXPECT_THAT(result.ids, ElementsAre(1, 2));
  EXPECT_THAT(result.weights, Each(FloatEq(1)));
}

TEST_P(Routing, WeightsAreRenormalisedAndThenScaled) {
  const RouterSpec router = {
      .scoring = Scoring::kGiven, .renormalize = true, .epsilon = 1, .scale = 3};
  EXPECT_THAT(Route(router, 2, {1, 0, 4}).weights, ElementsAre(FloatEq(2), FloatEq(0.5)));
}

TEST_P(Routing, NonFiniteLogitsStillGiveDistinctIds) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  RouterSpec sigmoid = Grouped(4, 2, GroupScore::kTopTwoSum);
  sigmoid.scoring = Scoring::kSigmoid;
  for (const RouterSpec& router : {RouterSpec{}, sigmoid, Grouped(4, 2, GroupScore::kMax)}) {
    for (const float poison : {std::nanf(""), kInfinity, -kInfinity}) {
      const std::vector ids = Route(router, 5, std::vector(12, poison)).ids;
      EXPECT_THAT(std::set(ids.begin(), ids.end()), testing::SizeIs(5));
      EXPECT_THAT(ids, Each(testing::AllOf(testing::Ge(0), testing::Lt(12))));
    }
  }
}

TEST_P(Routing, ASkippedScoreStillCountsInTheSum) {
  const LayerSpec spec = {
      8, 8, 4, 2, {.scoring = Scoring::kGiven, .renormalize = true, .skip_nonpositive = true}};
  const Form form = {.logits = {3, -1, 9, 1}, .top_k = 5, .ids = {0, 1, 3, 3, -1}};
  const std::vector<float> x = RandomTokens(spec, 1, 1);
  LoadedLayer layer = Layer(spec);
  EXPECT_THAT(layer.Run(x, form).weights, ElementsAre(0.75F, 0, 0.25F, 0.25F, 0));
  EXPECT_THAT(layer.Check(x, form), IsOk());
}

TEST_P(Routing, ACallersUnlikelyExpertsStillShareTheWeight) {
  const Form form = {.logits = {110, 0, 1, 0}, .top_k = 2, .ids = {1, 2}};
  EXPECT_THAT(
      Layer({1, 8, 4, 2, {.renormalize = true}}).Run(std::vector{1.0F}, form).weights,
      ElementsAre(testing::FloatNear(0.268941F, 1e-6F), testing::FloatNear(0.731059F, 1e-6F)));
}

TEST_P(Routing, AnF32RouterIsNotRounded) {
  for (const DType compute_type : {DType::kBF16, DType::kF16}) {
    LayerSpec spec = {1, 16, 4, 2};
    spec.compute_type = compute_type;
    spec.router_type = DType::kF32;
    const auto row = [](int expert) { return 1.337F + 0x1p-21F * static_cast<float>(expert); };
    EXPECT_THAT(Layer(spec, 0, row).Run(std::vector{1.0F}).ids, ElementsAre(3, 2));
  }
}

TEST_P(Routing, AnyKAndAnyGroupingMatchTheReference) {
  for (const auto [experts, groups, kept, top_k] : {std::array{256, 8, 4, 8},
                                                    {160, 8, 3, 6},
                                                    {1024, 32, 1, 32},
                                                    {63, 21, 10, 22},
                                                    {64, 32, 7, 13},
                                                    {1022, 2, 1, 31},
                                                    {35, 5, 4, 1}}) {
    for (const GroupScore score : {GroupScore::kMax, GroupScore::kTopTwoSum}) {
      LayerSpec spec = {16, 16, experts, top_k, Grouped(groups, kept, score)};
      spec.router.scoring = score == GroupScore::kMax ? Scoring::kSoftmax : Scoring::kSigmoid;
      spec.router.has_selection_bias = top_k % 2 == 0;
      spec.compute_type = DType::kF16;
      EXPECT_THAT(LoadedLayer(NewBackend(), spec, 70).Check(RandomTokens(spec, 70, 1)), IsOk())
          << experts;
    }
  }
}

TEST(Validate, RefusesADegenerateRouterByField) {
  const auto validate = [](int groups, int kept) {
    return Validate({8, 8, 12, 4, Grouped(groups, kept, GroupScore::kTopTwoSum)});
  };
  EXPECT_THAT(validate(3, 1), IsOk());
  EXPECT_THAT(validate(5, 2), IsInvalid("n_group must divide the 12 experts"));
  EXPECT_THAT(validate(12, 6), IsInvalid("n_group leaves one expert a group"));
  EXPECT_THAT(validate(4, 1), IsInvalid("topk_group keeps 3 experts"));
  EXPECT_THAT(validate(2, 3), IsInvalid("topk_group must be 1 to 2"));
  EXPECT_THAT(validate(33, 1), IsInvalid("n_group must be 1 to 32"));
}

}  // namespace
}  // namespace expertd
