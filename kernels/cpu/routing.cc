#include "kernels/cpu/routing.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <tuple>

namespace expertd::cpu {

void ChooseRoutes(const LayerSpec& spec, const float* logits, std::int32_t* ids, float* weights) {
  std::array<std::int32_t, kMaxExperts> storage;
  const std::span order(storage.data(), spec.num_experts);
  std::iota(order.begin(), order.end(), 0);
  // NaN ranks last, and the lowest id wins a tie.
  std::ranges::partial_sort(order, order.begin() + spec.top_k, {}, [&](std::int32_t id) {
    const bool nan = std::isnan(logits[id]);
    return std::tuple(nan, nan ? 0.0F : -logits[id], id);
  });

  const auto score = [&](std::int32_t id) { return std::exp(logits[id] - logits[order[0]]); };
  float sum = 0;
  for (const std::int32_t id : spec.renormalize ? order.first(spec.top_k) : order) sum += score(id);
  for (int k = 0; k < spec.top_k; ++k) {
    ids[k] = order[k];
    weights[k] = score(order[k]) / sum;
  }
}

void Plan::Build(std::span<const std::int32_t> ids, int top_k, int num_experts) {
  first_row.assign(num_experts + 1, 0);
  for (const std::int32_t id : ids) {
    if (id != kNoExpert) ++first_row[id];
  }
  // Each entry starts at the end of its expert's rows, and counts down to their start.
  std::partial_sum(first_row.begin(), first_row.end(), first_row.begin());
  row_of_slot.assign(ids.size(), -1);
  token_of_row.resize(first_row.back());
  for (int slot = static_cast<int>(ids.size()) - 1; slot >= 0; --slot) {
    if (ids[slot] == kNoExpert) continue;
    row_of_slot[slot] = --first_row[ids[slot]];
    token_of_row[row_of_slot[slot]] = slot / top_k;
  }
}

}  // namespace expertd::cpu
