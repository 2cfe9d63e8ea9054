#include "kernels/backend.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/status.h"

namespace expertd {
namespace {

std::string BytesText(std::int64_t bytes) {
  return absl::StrFormat("%d bytes (%.1f GB)", bytes, static_cast<double>(bytes) / 1e9);
}

std::string RemedyFor(const Footprint& footprint) {
  std::string remedy = absl::StrCat("not one layer fits beside ", BytesText(footprint.scratch),
                                    " of scratch memory, which depends on the batch budget");
  std::int64_t left = footprint.free - footprint.scratch;
  std::int64_t largest = 0;
  for (const auto& [layer, bytes] : footprint.layers) {
    // Trained weights take 1 or 2% more than the least, and layers tend to be like earlier ones.
    largest = std::max(largest, bytes);
    left -= footprint.may_grow ? largest + largest / 32 : bytes;
    if (left < 0) break;
    remedy = absl::StrCat("layers ", footprint.layers.begin()->first, "-", layer,
                          footprint.may_grow ? " should fit" : " would fit");
  }
  return remedy;
}

absl::Status CheckFit(const Footprint& footprint, const std::string& device) {
  const std::int64_t needed = footprint.weights() + footprint.scratch;
  if (needed <= footprint.free) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "the model does not fit on ", device, ": it needs ", footprint.may_grow ? "at least " : "",
      BytesText(needed), " and ", BytesText(footprint.free), " are free; ", RemedyFor(footprint)));
}

std::vector<MatrixToLoad> MatricesToLoad(const Residency& residency, int layer) {
  std::vector<MatrixToLoad> matrices;
  for (const Gemm gemm : kGemms) {
    const std::vector<Factor> factors = SpecOf(residency.spec, gemm).factors;
    for (int index = 0; index < residency.CountOf(gemm); ++index) {
      const int expert = IsRouted(gemm) ? residency.experts.first + index : 0;
      for (int number = 0; const Factor& factor : factors) {
        matrices.push_back({{layer, factor.weights, expert}, {}, gemm, index, number++});
        if (factor.bias) matrices.back().bias = {layer, *factor.bias, expert};
      }
    }
  }
  return matrices;
}

}  // namespace

Residency::Residency(const WeightSource& source, std::span<const int> layer_numbers,
                     int max_batch_tokens, std::optional<ExpertRange> some_experts)
    : spec(source.spec()),
      overrides(source.overrides()),
      budget(BatchBudget::For(spec, max_batch_tokens)),
      experts(some_experts.value_or(ExpertRange{.count = spec.num_experts})) {
  for (const int layer : layer_numbers) layers[layer] = source.FormatsOf(layer);
}

int Residency::CountOf(Gemm gemm) const {
  if (IsRouted(gemm)) return experts.count;
  if (IsShared(gemm)) return spec.shared_width > 0 && experts.first == 0 ? 1 : 0;
  return spec.latent_size > 0 ? 1 : 0;
}

std::int64_t Footprint::weights() const {
  std::int64_t total = 0;
  for (const auto& [layer, bytes] : layers) total += bytes;
  return total;
}

absl::Status Backend::Grow(int layer, std::int64_t layer_bytes, std::int64_t scratch_bytes) {
  footprint_.layers.at(layer) += layer_bytes;
  footprint_.scratch += scratch_bytes;
  return CheckFit(footprint_, device());
}

absl::Status Backend::Run(const Batch& batch) {
  EXPERTD_RETURN_IF_ERROR(Start(batch));
  for (Progress progress = {}; progress != Progress::kDone;) {
    EXPERTD_ASSIGN_OR_RETURN(progress, Poll());
  }
  return absl::OkStatus();
}

absl::Status Backend::Load(const WeightSource& source, const Residency& residency,
                           const LoadProgress& progress) {
  residency_ = residency;
  EXPERTD_ASSIGN_OR_RETURN(footprint_, Measure());
  EXPERTD_RETURN_IF_ERROR(CheckFit(footprint_, device()));
  EXPERTD_RETURN_IF_ERROR(Allocate());
  std::int64_t done = 0;
  for (const auto& [layer, formats] : residency.layers) {
    EXPERTD_ASSIGN_OR_RETURN(Parameters parameters, source.ReadParameters(layer));
    EXPERTD_RETURN_IF_ERROR(LoadParameters(layer, std::move(parameters)));
    const std::vector<MatrixToLoad> matrices = MatricesToLoad(residency, layer);
    for (const MatrixToLoad& matrix : matrices) {
      EXPERTD_RETURN_IF_ERROR(LoadMatrix(source, matrix));
      if (!progress) continue;
      EXPERTD_RETURN_IF_ERROR(
          progress(++done, std::ssize(matrices) * std::ssize(residency.layers)));
    }
  }
  return FinishLoad();
}

}  // namespace expertd
