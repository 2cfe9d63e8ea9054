// A Hugging Face checkpoint as a WeightSource.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "model/weight_source.h"

namespace expertd {

struct Model {
  std::string family;
  std::unique_ptr<WeightSource> weights;
  // As the checkpoint's files name them: all those of the MoE blocks, and the routed experts'
  // alone.
  std::set<std::string> tensor_names;
  std::set<std::string> routed_tensor_names;
  // For the end of a load: fails if any of the files has been written to since they were opened.
  std::function<absl::Status()> check_unchanged = absl::OkStatus;
};

// Checks the name, dtype, shape and extent of every MoE tensor. Reads no weights.
absl::StatusOr<Model> OpenCheckpoint(const std::filesystem::path& directory);

// The OptionList of a whole or a stripped checkpoint, from its config.json alone.
absl::StatusOr<std::vector<std::string>> ReadOptionList(const std::filesystem::path& directory);

struct Quantization;
absl::StatusOr<Quantization> ReadQuantizationOf(const std::filesystem::path& directory);

}  // namespace expertd
