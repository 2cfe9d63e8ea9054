// PEFT adapters that lie in a model's folder, which transformers applies as it loads the model.
#pragma once

#include <filesystem>

#include "absl/status/status.h"
#include "model/checkpoint/families.h"

namespace expertd {

inline constexpr const char* kAdapterConfig = "adapter_config.json";

inline constexpr const char* kAdapterAdvice =
    "merge the adapter into its model, as PEFT's merge_and_unload() does, and serve the result";

// Fails if the folder holds an adapter that changes an MoE block, or that may do so.
absl::Status CheckAdapter(const std::filesystem::path& directory, const Architecture& architecture);

}  // namespace expertd
