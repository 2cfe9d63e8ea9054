#include "kernels/reference/compare.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/status.h"

namespace expertd::reference {

double ToleranceFor(const Layer& layer, bool on_gpu) {
  const bool fp8 = std::ranges::any_of(layer.source.FormatsOf(layer.number), HasFp8Activations);
  return on_gpu && fp8 && !layer.fp8_activations ? kFp8RowTolerance : kRowTolerance;
}

absl::StatusOr<double> CompareRows(std::span<const float> actual, std::span<const double> expected,
                                   int width, double tolerance) {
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
    if (!(error <= tolerance)) return Invalid("row ", row, " has a relative error of ", error);
    worst = std::max(worst, error);
  }
  return worst;
}

absl::StatusOr<Routes> FollowChoice(const Layer& layer, std::span<const double> logits,
                                    std::span<const std::int32_t> ids) {
  const LayerSpec& spec = layer.source.spec();
  EXPERTD_ASSIGN_OR_RETURN(const Choice choice, Choose(layer, logits));
  if (ids.size() != choice.ids.size()) return Invalid(ids.size(), " ids, not ", choice.ids.size());
  for (std::size_t slot = 0; slot < ids.size(); ++slot) {
    const std::size_t t = slot / spec.top_k;
    const std::int32_t id = ids[slot];
    if (id < 0 || id >= spec.num_experts ||
        std::ranges::count(ids.subspan(t * spec.top_k, spec.top_k), id) != 1 ||
        (id != choice.ids[slot] && !(choice.margins[t] < kRoutingMargin))) {
      return Invalid("row ", t, " chose expert ", id, " in place of ", choice.ids[slot]);
    }
  }
  return Weigh(layer, logits, ids);
}

absl::StatusOr<double> CompareLayer(const Layer& layer, std::span<const float> x,
                                    std::span<const std::int32_t> ids,
                                    std::span<const float> output, bool on_gpu) {
  EXPERTD_ASSIGN_OR_RETURN(const auto logits, Logits(layer, x));
  EXPERTD_ASSIGN_OR_RETURN(const Routes routes, FollowChoice(layer, logits, ids));
  EXPERTD_ASSIGN_OR_RETURN(const auto expected, Output(layer, x, routes));
  return CompareRows(output, expected, layer.source.spec().hidden_size,
                     ToleranceFor(layer, on_gpu));
}

}  // namespace expertd::reference
