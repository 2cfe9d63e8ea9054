// What a checkpoint's quantization_config says. Each tensor's own dtype and scales say the rest.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "model/checkpoint/config.h"
#include "model/layer_tensors.h"

namespace expertd {

// The block that an FP8 scale covers, if it names one. Refuses other formats by name.
absl::StatusOr<std::optional<MatrixShape>> ReadQuantization(Config config);

}  // namespace expertd
