#include "kernels/reference/compare.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/status.h"
#include "kernels/reference/reference.h"

namespace expertd::reference {
namespace {

absl::Status CompareChoice(const LayerSpec& spec, std::span<const double> logits,
                           std::span<const std::int32_t> ids) {
  const std::vector<std::int32_t> expected = Choose(spec, logits);
  if (ids.size() != expected.size()) return Invalid(ids.size(), " ids, not ", expected.size());
  for (std::size_t slot = 0; slot < ids.size(); ++slot) {
    const std::size_t t = slot / spec.top_k;
    const auto z = logits.subspan(t * spec.num_experts, spec.num_experts);
    const std::int32_t id = ids[slot];
    if (id < 0 || id >= spec.num_experts ||
        std::ranges::count(ids.subspan(t * spec.top_k, spec.top_k), id) != 1 ||
        !(std::abs(z[id] - z[expected[slot]]) < kRoutingMargin)) {
      return Invalid("row ", t, " chose expert ", id, " in place of ", expected[slot]);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<double> CompareRows(std::span<const float> actual, std::span<const double> expected,
                                   int width) {
  if (actual.size() != expected.size()) {
    return Invalid(actual.size(), " values, not ", expected.size());
  }
  double worst = 0;
  for (std::size_t row = 0; row < actual.size() / width; ++row) {
    double difference = 0;
    double norm = 0;
    for (std::size_t i = row * width; i < (row + 1) * width; ++i) {
      difference += (actual[i] - expected[i]) * (actual[i] - expected[i]);
      norm += expected[i] * expected[i];
    }
    const double error = difference == 0 ? 0 : std::sqrt(difference / norm);
    if (!(error <= kRowTolerance)) return Invalid("row ", row, " has a relative error of ", error);
    worst = std::max(worst, error);
  }
  return worst;
}

absl::StatusOr<double> CompareLayer(const WeightSource& source, int layer, std::span<const float> x,
                                    std::span<const std::int32_t> ids,
                                    std::span<const float> output) {
  EXPERTD_ASSIGN_OR_RETURN(const auto logits, Logits(source, layer, x));
  EXPERTD_RETURN_IF_ERROR(CompareChoice(source.spec(), logits, ids));
  const Routes routes = Weigh(source.spec(), logits, {ids.begin(), ids.end()});
  EXPERTD_ASSIGN_OR_RETURN(const auto expected, Experts(source, layer, x, routes));
  return CompareRows(output, expected, source.spec().hidden_size);
}

}  // namespace expertd::reference
