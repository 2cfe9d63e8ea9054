#include "kernels/reference/reference.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <utility>

#include "base/status.h"

namespace expertd::reference {
namespace {

absl::StatusOr<std::vector<float>> ReadMatrix(const WeightSource& source, MatrixId id) {
  std::vector<float> matrix(ShapeOf(source.spec(), id.role).elements());
  EXPERTD_RETURN_IF_ERROR(source.Read(id, DType::kF32, std::as_writable_bytes(std::span(matrix))));
  return matrix;
}

// W v.
template <typename Value>
std::vector<double> Apply(const std::vector<float>& matrix, std::span<const Value> v) {
  std::vector<double> y(matrix.size() / v.size());
#pragma omp parallel for if (matrix.size() > 1 << 20)
  for (std::size_t row = 0; row < y.size(); ++row) {
    for (std::size_t i = 0; i < v.size(); ++i) y[row] += double{matrix[row * v.size() + i]} * v[i];
  }
  return y;
}

double SwiGlu(double gate, double up) { return gate / (1 + std::exp(-gate)) * up; }

}  // namespace

absl::StatusOr<std::vector<double>> Logits(const WeightSource& source, int layer,
                                           std::span<const float> x) {
  const std::size_t hidden = source.spec().hidden_size;
  EXPERTD_ASSIGN_OR_RETURN(const auto router, ReadMatrix(source, {layer, Role::kRouter}));
  std::vector<double> logits;
  for (std::size_t t = 0; t < x.size() / hidden; ++t) {
    const std::vector<double> row = Apply(router, x.subspan(t * hidden, hidden));
    logits.insert(logits.end(), row.begin(), row.end());
  }
  return logits;
}

std::vector<std::int32_t> Choose(const LayerSpec& spec, std::span<const double> logits) {
  std::vector<std::int32_t> ids;
  std::vector<std::int32_t> order(spec.num_experts);
  for (; !logits.empty(); logits = logits.subspan(spec.num_experts)) {
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](int a, int b) { return logits[a] > logits[b]; });
    ids.insert(ids.end(), order.begin(), order.begin() + spec.top_k);
  }
  return ids;
}

Routes Weigh(const LayerSpec& spec, std::span<const double> logits, std::vector<std::int32_t> ids) {
  Routes routes = {.top_k = spec.top_k, .ids = std::move(ids)};
  for (std::size_t t = 0; t < logits.size() / spec.num_experts; ++t) {
    const auto z = logits.subspan(t * spec.num_experts, spec.num_experts);
    const auto chosen = std::span(routes.ids).subspan(t * spec.top_k, spec.top_k);
    const double largest = std::ranges::max(z);
    double sum = 0;
    for (int e = 0; e < spec.num_experts; ++e) {
      if (!spec.renormalize || std::ranges::count(chosen, e) > 0) sum += std::exp(z[e] - largest);
    }
    for (const int e : chosen) routes.weights.push_back(std::exp(z[e] - largest) / sum);
  }
  return routes;
}

absl::StatusOr<std::vector<double>> Experts(const WeightSource& source, int layer,
                                            std::span<const float> x, const Routes& routes) {
  const std::size_t hidden = source.spec().hidden_size;
  std::map<int, std::vector<std::size_t>> slots_of_expert;
  for (std::size_t slot = 0; slot < routes.ids.size(); ++slot) {
    if (routes.ids[slot] != kNoExpert) slots_of_expert[routes.ids[slot]].push_back(slot);
  }

  std::vector<double> out(x.size());
  for (const auto& [expert, slots] : slots_of_expert) {
    EXPERTD_ASSIGN_OR_RETURN(const auto gate, ReadMatrix(source, {layer, Role::kGate, expert}));
    EXPERTD_ASSIGN_OR_RETURN(const auto up, ReadMatrix(source, {layer, Role::kUp, expert}));
    EXPERTD_ASSIGN_OR_RETURN(const auto down, ReadMatrix(source, {layer, Role::kDown, expert}));
    for (const std::size_t slot : slots) {
      const std::size_t t = slot / routes.top_k;
      const auto v = x.subspan(t * hidden, hidden);
      std::vector<double> h = Apply(gate, v);
      std::ranges::transform(h, Apply(up, v), h.begin(), SwiGlu);
      const std::vector<double> y = Apply<double>(down, h);
      for (std::size_t i = 0; i < hidden; ++i) out[t * hidden + i] += routes.weights[slot] * y[i];
    }
  }
  return out;
}

}  // namespace expertd::reference
