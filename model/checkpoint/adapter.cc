#include "model/checkpoint/adapter.h"

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/strip.h"
#include "base/status.h"
#include "model/checkpoint/block_tensors.h"
#include "model/checkpoint/config.h"
#include "tensor/safetensors.h"

namespace expertd {
namespace {

// Whether the last part of a module's name occurs in no MoE block.
bool IsOutsideBlocks(const std::string& module) {
  static const std::set<std::string> names = {"q_proj",       "k_proj",
                                              "v_proj",       "o_proj",
                                              "qkv_proj",     "q_a_proj",
                                              "q_b_proj",     "kv_b_proj",
                                              "in_proj",      "out_proj",
                                              "lm_head",      "score",
                                              "embed_tokens", "kv_a_proj_with_mqa"};
  return names.contains(module.substr(module.rfind('.') + 1));
}

// For an adapter whose tensors cannot be listed, such as a pickled one.
bool TargetsAvoidBlocks(Config& config) {
  for (const char* key : {"target_modules", "target_parameters", "modules_to_save"}) {
    const auto modules = config.Get(key, std::vector<std::string>());
    if (!std::ranges::all_of(modules, IsOutsideBlocks)) return false;
  }
  // A string is a regular expression, and with no targets PEFT picks its own.
  return config.status().ok() && config.Has("target_modules");
}

}  // namespace

absl::Status CheckAdapter(const std::filesystem::path& directory,
                          const Architecture& architecture) {
  std::error_code ignored;
  if (!std::filesystem::exists(directory / kAdapterConfig, ignored)) return absl::OkStatus();
  const auto refuse = [&](const std::string& what) {
    return Invalid(directory.string(), " holds an adapter that ", what, "; ", kAdapterAdvice);
  };
  EXPERTD_ASSIGN_OR_RETURN(const nlohmann::json json, ReadJsonObject(directory / kAdapterConfig));
  Config config(json);
  if (config.Has("layer_replication")) return refuse("repeats layers");

  const std::filesystem::path weights = directory / "adapter_model.safetensors";
  if (!std::filesystem::exists(weights, ignored)) {
    return TargetsAvoidBlocks(config) ? absl::OkStatus() : refuse("may change the MoE blocks");
  }
  EXPERTD_ASSIGN_OR_RETURN(const SafetensorsFile file, SafetensorsFile::Open(weights));
  for (const std::string& name : file.Names()) {
    if (PlaceOf(architecture, std::string(absl::StripPrefix(name, "base_model.")))) {
      return refuse("changes an MoE block with " + name);
    }
  }
  return absl::OkStatus();
}

}  // namespace expertd
