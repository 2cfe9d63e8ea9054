// What people call a checkpoint.
#pragma once

#include <filesystem>
#include <string>

namespace expertd {

// ORG/NAME for a folder in the Hugging Face cache, or one that deploy/download.py has filled.
// Otherwise, the folder's own name. It is escaped as by OneLine.
std::string ModelName(const std::filesystem::path& folder);

}  // namespace expertd
