// A Hugging Face checkpoint as a WeightSource.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/weight_source.h"

namespace expertd {

struct Model {
  std::string family;
  std::unique_ptr<WeightSource> weights;
};

// Checks the name, dtype, shape and extent of every MoE tensor. Reads no weights.
absl::StatusOr<Model> OpenCheckpoint(const std::filesystem::path& directory);

}  // namespace expertd
