// Writing a file that a user has named, and that may exist.
#pragma once

#include <filesystem>
#include <span>
#include <string_view>

#include "absl/status/status.h"

namespace expertd {

// Makes the file hold `parts`, one after another. A write that fails leaves the old contents. The
// file keeps its links, owner, mode and access list. A pipe or a device is written through.
absl::Status WriteOutputFile(const std::filesystem::path& path,
                             std::span<const std::string_view> parts);

}  // namespace expertd
