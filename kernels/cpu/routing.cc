#include "kernels/cpu/routing.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <tuple>

#include "kernels/activation.h"

namespace expertd::cpu {

namespace {

// Moves the best `count` of `places` to the front. NaN ranks last, and the lowest wins a tie.
void Rank(std::span<std::int32_t> places, std::size_t count, const float* keys) {
  std::ranges::partial_sort(places, places.first(count).end(), {}, [&](std::int32_t place) {
    const bool nan = std::isnan(keys[place]);
    return std::tuple(nan, nan ? 0.0F : -keys[place], place);
  });
}

}  // namespace

TokenRouter::TokenRouter(const LayerSpec& spec, std::span<const float> logits)
    : router_(spec.router), logits_(logits) {
  const std::span scores(scores_.data(), logits.size());
  std::ranges::copy(logits, scores.begin());
  if (router_.scoring == Scoring::kSigmoid) {
    const float cap = router_.logit_cap;
    for (float& score : scores) score = TimesSigmoid(1, cap > 0 ? SoftCap(score, cap) : score);
  } else if (router_.scoring == Scoring::kSqrtSoftplus) {
    for (float& score : scores) score = SqrtSoftplus(score);
  } else if (router_.scoring == Scoring::kSoftmax) {
    const float largest = std::ranges::max(logits);
    float sum = 0;
    for (float& score : scores) sum += score = std::exp(score - largest);
    for (float& score : scores) score /= sum;
  }
}

void TokenRouter::Choose(std::span<const float> selection_bias, std::span<std::int32_t> ids) const {
  std::array<float, kMaxExperts> biased = scores_;
  if (router_.bias_on_logits) std::ranges::copy(logits_, biased.begin());
  for (std::size_t e = 0; e < selection_bias.size(); ++e) biased[e] += selection_bias[e];
  // Scores saturate, and would make false ties.
  const float* keys = selection_bias.empty() ? logits_.data() : biased.data();
  std::array<std::int32_t, kMaxExperts> storage;
  std::span candidates(storage.data(), logits_.size());
  std::iota(candidates.begin(), candidates.end(), 0);

  if (router_.uses_groups()) {
    const std::size_t size = candidates.size() / router_.groups;
    const bool by_max = router_.group_score == GroupScore::kMax;
    std::array<float, kMaxGroups> group_scores;
    std::array<std::int32_t, kMaxGroups> groups;
    for (int g = 0; g < router_.groups; ++g) {
      const std::span members = candidates.subspan(g * size, size);
      Rank(members, by_max ? 1 : 2, by_max ? keys : biased.data());
      group_scores[g] = by_max ? keys[members[0]] : biased[members[0]] + biased[members[1]];
      groups[g] = g;
    }
    Rank(std::span(groups).first(router_.groups), router_.kept_groups, group_scores.data());
    candidates = candidates.first(router_.kept_groups * size);
    for (std::size_t i = 0; i < candidates.size(); ++i) {
      candidates[i] = static_cast<std::int32_t>(groups[i / size] * size + i % size);
    }
  }
  Rank(candidates, ids.size(), keys);
  std::ranges::copy(candidates.first(ids.size()), ids.begin());
}

void TokenRouter::Weigh(std::span<const std::int32_t> ids, std::span<const float> expert_scales,
                        std::span<float> weights) {
  if (router_.softmax_of_chosen()) {
    float largest = -INFINITY;
    for (const std::int32_t id : ids) {
      if (id != kNoExpert) largest = std::max(largest, logits_[id]);
    }
    for (const std::int32_t id : ids) {
      if (id != kNoExpert) scores_[id] = std::exp(logits_[id] - largest);
    }
  }
  float sum = 0;
  for (const std::int32_t id : ids) sum += id == kNoExpert ? 0 : scores_[id];
  const float divisor = router_.renormalize ? router_.DivisorFor(sum) : 1;
  std::ranges::transform(ids, weights.begin(), [&](std::int32_t id) {
    if (id == kNoExpert) return 0.0F;
    return scores_[id] / divisor * router_.scale * (expert_scales.empty() ? 1 : expert_scales[id]);
  });
}

void Plan::Build(std::span<const std::int32_t> ids, std::span<const float> weights, int top_k,
                 int num_experts) {
  first_row.assign(num_experts + 1, 0);
  for (const std::int32_t id : ids) {
    if (id != kNoExpert) ++first_row[id];
  }
  // Each entry starts at the end of its expert's rows, and counts down to their start.
  std::partial_sum(first_row.begin(), first_row.end(), first_row.begin());
  row_of_slot.assign(ids.size(), -1);
  token_of_row.resize(first_row.back());
  weight_of_row.resize(first_row.back());
  for (int slot = static_cast<int>(ids.size()) - 1; slot >= 0; --slot) {
    if (ids[slot] == kNoExpert) continue;
    row_of_slot[slot] = --first_row[ids[slot]];
    token_of_row[row_of_slot[slot]] = slot / top_k;
    weight_of_row[row_of_slot[slot]] = weights[slot];
  }
}

}  // namespace expertd::cpu
