#include "kernels/layer_spec.h"

#include <algorithm>

#include "base/status.h"

namespace expertd {
namespace {

absl::Status CheckRange(const char* field, int value, int limit) {
  if (value >= 1 && value <= limit) return absl::OkStatus();
  return Invalid(field, " must be 1 to ", limit, ", got ", value);
}

}  // namespace

absl::Status Validate(const LayerSpec& spec) {
  EXPERTD_RETURN_IF_ERROR(CheckRange("the hidden size", spec.hidden_size, kMaxHiddenSize));
  EXPERTD_RETURN_IF_ERROR(CheckRange("the expert width", spec.expert_width, kMaxExpertWidth));
  EXPERTD_RETURN_IF_ERROR(CheckRange("the number of experts", spec.num_experts, kMaxExperts));
  return CheckRange("the number of experts per token", spec.top_k,
                    std::min(kMaxTopK, spec.num_experts));
}

}  // namespace expertd
