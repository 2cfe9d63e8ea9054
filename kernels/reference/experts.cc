#include <algorithm>
#include <map>
#include <numbers>

#include "base/status.h"
#include "kernels/reference/algebra.h"
#include "kernels/reference/reference.h"
#include "tensor/dtype.h"

namespace expertd::reference {
namespace {

using Tokens = std::vector<Vector>;

// With no gate, `g` is the one sum and `u` is 1.
double ActivationOf(const Activation& activation, double g, double u) {
  const double limit = activation.limit;
  switch (activation.function) {
    case Function::kSilu:
      return g * Sigmoid(g) * u;
    case Function::kGeluTanh:
      return g / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (g + 0.044715 * g * g * g))) *
             u;
    case Function::kGeluErf:
      return g / 2 * (1 + std::erf(g / std::numbers::sqrt2)) * u;
    case Function::kRelu:
      return std::max(g, 0.0) * u;
    case Function::kReluSquared:
      return std::max(g, 0.0) * std::max(g, 0.0) * u;
    case Function::kSigmoid:
      return Sigmoid(g) * u;
    case Function::kTanh:
      return std::tanh(g) * u;
    case Function::kClampedSilu:
      return std::min(g, limit) * Sigmoid(activation.alpha * std::min(g, limit)) *
             (std::clamp(u, -limit, limit) + activation.up_offset);
    case Function::kCappedSilu:
      return std::min(g * Sigmoid(g), limit) * std::clamp(u, -limit, limit);
    case Function::kSitu:
      return SoftCap(g, limit) * Sigmoid(g) * SoftCap(u, activation.up_limit);
  }
  return 0;
}

void QuantizeToFp8(Vector& v) {
  std::vector<float> values(v.begin(), v.end());
  RoundTo(DType::kBF16, values);
  for (std::size_t first = 0; first < v.size(); first += kFp8Group) {
    const auto group =
        std::span(values).subspan(first, std::min<std::size_t>(kFp8Group, v.size() - first));
    float largest = 1e-10F;
    for (const float value : group) largest = std::max(largest, std::abs(value));
    const float scale = largest * (1.0F / 448);
    for (float& value : group) value *= 1 / scale;
    RoundTo(DType::kF8E4M3, group);
    for (std::size_t i = 0; i < group.size(); ++i) v[first + i] = double{group[i]} * scale;
  }
}

// Replaces each input by a GEMM's output for it.
absl::Status RunGemm(const Layer& layer, Gemm gemm, int expert, Tokens& inputs) {
  const LayerSpec spec = layer.spec();
  if (layer.fp8_activations && HasFp8Activations(layer.source.FormatsOf(layer.number)[gemm])) {
    std::ranges::for_each(inputs, QuantizeToFp8);
  }
  std::vector<Tokens> sums;
  for (const Factor& factor : SpecOf(spec, gemm).factors) {
    EXPERTD_ASSIGN_OR_RETURN(const auto matrix, layer.Read(factor.weights, expert));
    EXPERTD_ASSIGN_OR_RETURN(const auto bias,
                             factor.bias ? layer.Read(*factor.bias, expert) : std::vector<float>());
    sums.emplace_back();
    for (const Vector& v : inputs) sums.back().push_back(Apply(matrix, v, bias));
  }
  if (!sums.empty()) inputs = sums[0];
  for (std::size_t t = 0; t < inputs.size() && IsActivated(gemm); ++t) {
    for (std::size_t i = 0; i < inputs[t].size(); ++i) {
      inputs[t][i] = ActivationOf(spec.ActivationOf(IsShared(gemm)), sums[0][t][i],
                                  sums.size() == 2 ? sums[1][t][i] : 1);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Tokens> RoutedSum(const Layer& layer, const Tokens& v, const Routes& routes,
                                 ExpertRange experts) {
  const LayerSpec spec = layer.spec();
  const Norm& norm = spec.output_norm;
  EXPERTD_ASSIGN_OR_RETURN(const auto gain, layer.Read(Role::kOutputGain));
  std::map<int, std::vector<std::size_t>> slots_of_expert;
  for (std::size_t slot = 0; slot < routes.ids.size(); ++slot) {
    if (!routes.skipped.empty() && routes.skipped[slot]) continue;
    if (experts.IndexOf(routes.ids[slot]) >= 0) slots_of_expert[routes.ids[slot]].push_back(slot);
  }

  Tokens sum(v.size(), Vector(spec.routed_size()));
  for (const auto& [expert, slots] : slots_of_expert) {
    Tokens rows;
    for (const std::size_t slot : slots) {
      rows.push_back(
          Times(v[slot / routes.top_k], spec.weight_on_input ? routes.weights[slot] : 1));
    }
    EXPERTD_RETURN_IF_ERROR(RunGemm(layer, Gemm::kUp, expert, rows));
    EXPERTD_RETURN_IF_ERROR(RunGemm(layer, Gemm::kDown, expert, rows));
    for (std::size_t i = 0; i < slots.size(); ++i) {
      const Vector y = spec.gain_before_output_norm
                           ? Normalized(WithGain(rows[i], norm, gain), norm)
                           : WithGain(Normalized(rows[i], norm), norm, gain);
      Add(sum[slots[i] / routes.top_k],
          Times(y, spec.weight_on_input ? 1 : routes.weights[slots[i]]));
    }
  }
  return sum;
}

absl::StatusOr<Tokens> Block(const Layer& layer, const Tokens& x, const Routes& routes,
                             ExpertRange experts) {
  const LayerSpec spec = layer.spec();
  EXPERTD_ASSIGN_OR_RETURN(const auto gain, layer.Read(Role::kLatentGain));
  Tokens v = x;
  EXPERTD_RETURN_IF_ERROR(RunGemm(layer, Gemm::kLatentIn, 0, v));
  for (Vector& row : v) row = WithGain(Normalized(row, spec.latent_norm), spec.latent_norm, gain);
  EXPERTD_ASSIGN_OR_RETURN(Tokens out, RoutedSum(layer, v, routes, experts));
  EXPERTD_ASSIGN_OR_RETURN(const auto sum_gain, layer.Read(Role::kSumGain));
  for (Vector& row : out) row = WithGain(Normalized(row, spec.sum_norm), spec.sum_norm, sum_gain);
  EXPERTD_RETURN_IF_ERROR(RunGemm(layer, Gemm::kLatentOut, 0, out));
  if (spec.shared_width == 0 || experts.first > 0) return out;

  EXPERTD_ASSIGN_OR_RETURN(const auto gate, layer.Read(Role::kSharedWeight));
  Tokens shared = x;
  EXPERTD_RETURN_IF_ERROR(RunGemm(layer, Gemm::kSharedUp, 0, shared));
  EXPERTD_RETURN_IF_ERROR(RunGemm(layer, Gemm::kSharedDown, 0, shared));
  for (std::size_t t = 0; t < x.size(); ++t) {
    const double weight = gate.empty() ? 1 : Sigmoid(Apply(gate, x[t])[0]);
    Add(out[t], Times(shared[t], weight * spec.shared_scale));
  }
  return out;
}

}  // namespace

absl::StatusOr<Vector> Output(const Layer& layer, std::span<const float> x, const Routes& routes,
                              const Part& part) {
  const LayerSpec spec = layer.spec();
  const std::size_t width = part.routed_only ? spec.routed_size() : spec.hidden_size;
  Tokens tokens;
  for (std::size_t t = 0; t < x.size() / width; ++t) tokens.push_back(RowOf(x, t, width));
  const ExpertRange experts = part.experts.value_or(ExpertRange{.count = spec.num_experts});
  EXPERTD_ASSIGN_OR_RETURN(tokens,
                           (part.routed_only ? RoutedSum : Block)(layer, tokens, routes, experts));
  Vector output;
  for (const Vector& row : tokens) output.insert(output.end(), row.begin(), row.end());
  return output;
}

}  // namespace expertd::reference
