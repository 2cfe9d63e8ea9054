#include "kernels/backend.h"

#include "absl/strings/str_format.h"
#include "base/status.h"

namespace expertd {
namespace {

std::string BytesText(std::int64_t bytes) {
  return absl::StrFormat("%d bytes (%.1f GB)", bytes, static_cast<double>(bytes) / 1e9);
}

absl::Status CheckFit(const Footprint& footprint, std::span<const int> layers,
                      const std::string& device) {
  const std::int64_t needed = footprint.layer * std::ssize(layers) + footprint.scratch;
  if (needed <= footprint.free) return absl::OkStatus();
  const std::int64_t fitting = (footprint.free - footprint.scratch) / footprint.layer;
  const std::string remedy =
      fitting > 0 ? absl::StrCat("layers ", layers.front(), "-", layers[fitting - 1], " would fit")
                  : absl::StrCat("not one layer fits beside the batch budget's scratch memory of ",
                                 BytesText(footprint.scratch));
  return absl::ResourceExhaustedError(
      absl::StrCat("the model does not fit on ", device, ": it needs ", BytesText(needed), " and ",
                   BytesText(footprint.free), " are free; ", remedy));
}

}  // namespace

absl::Status Backend::Run(const Batch& batch) {
  EXPERTD_RETURN_IF_ERROR(Start(batch));
  return Wait();
}

absl::Status Backend::Load(const WeightSource& source, std::span<const int> layers,
                           const BatchBudget& budget, const LoadProgress& progress) {
  EXPERTD_ASSIGN_OR_RETURN(const Footprint footprint, Measure(source.spec(), budget));
  EXPERTD_RETURN_IF_ERROR(CheckFit(footprint, layers, device()));
  EXPERTD_RETURN_IF_ERROR(Allocate(source.spec(), layers, budget));
  std::int64_t done = 0;
  for (const int layer : layers) {
    const std::vector<MatrixId> matrices = MatricesOf(source.spec(), layer);
    for (const MatrixId id : matrices) {
      EXPERTD_RETURN_IF_ERROR(LoadMatrix(source, id));
      if (progress) {
        EXPERTD_RETURN_IF_ERROR(progress(++done, std::ssize(matrices) * std::ssize(layers)));
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace expertd
