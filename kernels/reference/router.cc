#include <algorithm>
#include <functional>
#include <limits>
#include <numeric>

#include "base/status.h"
#include "kernels/reference/algebra.h"
#include "kernels/reference/reference.h"

namespace expertd::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Vector Scores(const RouterSpec& router, Vector z) {
  for (double& value : z) {
    if (router.scoring == Scoring::kSigmoid) value = Sigmoid(SoftCap(value, router.logit_cap));
    if (router.scoring == Scoring::kSqrtSoftplus) {
      value = std::sqrt(std::max(value, 0.0) + std::log1p(std::exp(-std::abs(value))));
    }
  }
  if (router.scoring != Scoring::kSoftmax) return z;
  const double largest = std::ranges::max(z);
  for (double& value : z) value = std::exp(value - largest);
  return Times(z, 1 / std::reduce(z.begin(), z.end()));
}

// The places of the `count` largest keys. Lowers `margin` to the least gap that decided them.
std::vector<int> Best(const Vector& keys, std::size_t count, double& margin) {
  std::vector<int> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int i) { return std::pair(-keys[i], i); });
  for (std::size_t i = 0; i < count && i + 1 < keys.size(); ++i) {
    margin = std::min(margin, keys[order[i]] - keys[order[i + 1]]);
  }
  order.resize(count);
  return order;
}

std::vector<int> KeptGroups(const RouterSpec& router, const Vector& biased, double& margin) {
  Vector group_scores;
  for (int group = 0; group < router.groups; ++group) {
    Vector members = RowOf<double>(biased, group, biased.size() / router.groups);
    std::ranges::sort(members, std::greater());
    group_scores.push_back(members[0] + (router.group_score == GroupScore::kMax ? 0 : members[1]));
  }
  return Best(group_scores, router.kept_groups, margin);
}

}  // namespace

absl::StatusOr<Vector> Logits(const Layer& layer, std::span<const float> input) {
  const LayerSpec& spec = layer.source.spec();
  const Norm& norm = spec.router.input_norm;
  EXPERTD_ASSIGN_OR_RETURN(const auto router, layer.Read(Role::kRouter));
  EXPERTD_ASSIGN_OR_RETURN(const auto gain, layer.Read(Role::kRouterGain));
  EXPERTD_ASSIGN_OR_RETURN(const auto bias, layer.Read(Role::kRouterBias));
  Vector logits;
  for (std::size_t t = 0; t < input.size() / spec.hidden_size; ++t) {
    const Vector r = WithGain(Normalized(RowOf(input, t, spec.hidden_size), norm), norm, gain);
    const Vector z = Apply(router, Times(r, spec.router.logit_scale), bias);
    logits.insert(logits.end(), z.begin(), z.end());
  }
  return logits;
}

absl::StatusOr<Choice> Choose(const Layer& layer, std::span<const double> logits) {
  const LayerSpec& spec = layer.source.spec();
  EXPERTD_ASSIGN_OR_RETURN(const auto bias, layer.Read(Role::kSelectionBias));
  Choice choice;
  for (std::size_t t = 0; t < logits.size() / spec.num_experts; ++t) {
    double& margin = choice.margins.emplace_back(kInfinity);
    const Vector z = RowOf(logits, t, spec.num_experts);
    Vector biased = spec.router.bias_on_logits ? z : Scores(spec.router, z);
    for (std::size_t e = 0; e < bias.size(); ++e) biased[e] += bias[e];
    Vector keys = bias.empty() ? z : biased;  // Scores saturate, and would make false ties.
    if (spec.router.uses_groups()) {
      const bool by_max = spec.router.group_score == GroupScore::kMax;
      const std::vector<int> kept = KeptGroups(spec.router, by_max ? keys : biased, margin);
      for (int e = 0; e < spec.num_experts; ++e) {
        const int group = e / (spec.num_experts / spec.router.groups);
        if (std::ranges::count(kept, group) == 0) keys[e] = -kInfinity;
      }
    }
    for (const int e : Best(keys, spec.top_k, margin)) choice.ids.push_back(e);
  }
  return choice;
}

absl::StatusOr<Routes> Weigh(const Layer& layer, std::span<const double> logits,
                             std::span<const std::int32_t> ids, bool callers_ids) {
  const LayerSpec& spec = layer.source.spec();
  const RouterSpec& router = spec.router;
  EXPERTD_ASSIGN_OR_RETURN(const auto expert_scales, layer.Read(Role::kExpertScales));
  const std::size_t tokens = logits.size() / spec.num_experts;
  Routes routes = {.top_k = static_cast<int>(ids.size() / tokens), .ids = {ids.begin(), ids.end()}};
  for (std::size_t t = 0; t < tokens; ++t) {
    const Vector scores = Scores(router, RowOf(logits, t, spec.num_experts));
    const auto chosen = ids.subspan(t * routes.top_k, routes.top_k);
    double sum = router.epsilon;
    for (const int e : chosen) sum += e == kNoExpert ? 0 : scores[e];
    if (router.min_sum > 0) sum = std::max<double>(sum, router.min_sum);
    for (const int e : chosen) {
      const bool skip =
          e == kNoExpert || (callers_ids && router.skip_nonpositive && scores[e] <= 0);
      routes.skipped.push_back(skip);
      routes.weights.push_back(skip ? 0
                                    : scores[e] / (router.renormalize ? sum : 1) * router.scale *
                                          (expert_scales.empty() ? 1 : expert_scales[e]));
    }
  }
  return routes;
}

}  // namespace expertd::reference
