// A Hugging Face checkpoint as a WeightSource.
#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "model/weight_source.h"

namespace expertd {

struct Model {
  std::string family;
  std::unique_ptr<WeightSource> weights;
  std::set<std::string> tensor_names;  // Of the MoE blocks, as the checkpoint's files have them.
};

// In the config.json of a checkpoint that lacks its MoE blocks, the key of their fingerprint.
inline constexpr const char* kStrippedKey = "expertd_fingerprint";

// Checks the name, dtype, shape and extent of every MoE tensor. Reads no weights.
absl::StatusOr<Model> OpenCheckpoint(const std::filesystem::path& directory);

}  // namespace expertd
