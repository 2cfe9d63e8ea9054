// expertctl strip: the part of a checkpoint that a caller needs.
#pragma once

#include <filesystem>
#include <ostream>

#include "absl/status/status.h"

namespace expertd {

// Copies `model` without the routed experts, and records the MoE layers' identity. The folder
// `destination` must not exist, and appears only once it is complete.
absl::Status StripCommand(const std::filesystem::path& model,
                          const std::filesystem::path& destination, std::ostream& out);

}  // namespace expertd
