#include "model/checkpoint/tensor_store.h"

#include <system_error>
#include <utility>
#include <vector>

#include "base/status.h"
#include "model/checkpoint/config.h"

namespace expertd {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

// A snapshot's link counts even if it dangles, so that the error is about the link.
bool IsListed(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

absl::Status CheckInside(const std::string& file) {
  const fs::path path = fs::path(file).lexically_normal();
  if (!path.empty() && !path.is_absolute() && *path.begin() != "..") return absl::OkStatus();
  return Invalid("the file '", file, "' lies outside the checkpoint");
}

// The name of the one file of weights, or of the index.
absl::StatusOr<std::string> ChooseFile(const fs::path& directory) {
  const fs::path config_path = directory / "config.json";
  EXPERTD_ASSIGN_OR_RETURN(const nlohmann::json json, ReadJsonObject(config_path));
  Config config(json);
  if (config.Has("transformers_weights")) {
    std::string named = config.Get("transformers_weights", "");
    EXPERTD_RETURN_IF_ERROR(About(config_path.string(), config.status()));
    EXPERTD_RETURN_IF_ERROR(About(config_path.string(), CheckInside(named)));
    return named;
  }
  for (const char* name : {kSingleFile, kIndexFile}) {
    if (IsListed(directory / name)) return name;
  }
  const bool pickled = IsListed(directory / "pytorch_model.bin") ||
                       IsListed(directory / "pytorch_model.bin.index.json");
  return Invalid(directory.string(), " holds neither ", kSingleFile, " nor ", kIndexFile,
                 pickled ? "; pickled weights are not read, so save the model again" : "");
}

}  // namespace

absl::StatusOr<TensorStore> TensorStore::Open(const fs::path& directory, std::string file) {
  TensorStore store;
  store.directory_ = directory;
  if (file.empty()) {
    EXPERTD_ASSIGN_OR_RETURN(file, ChooseFile(directory));
  }
  const bool is_index = file.ends_with(".index.json");
  EXPERTD_RETURN_IF_ERROR(is_index ? store.OpenShards(directory / file) : store.OpenShard(file));
  return store;
}

absl::Status TensorStore::OpenShards(const fs::path& index_path) {
  EXPERTD_ASSIGN_OR_RETURN(const nlohmann::json index, ReadJsonObject(index_path));
  std::map<std::string, std::string> weight_map;
  try {
    index.at("weight_map").get_to(weight_map);
  } catch (const nlohmann::json::exception& error) {
    return Invalid(index_path.string(), ": no usable weight_map: ", error.what());
  }
  std::map<std::string, std::vector<std::string>> listed_by_shard;
  for (const auto& [name, shard] : weight_map) listed_by_shard[shard].push_back(name);
  for (const auto& [shard, listed] : listed_by_shard) {
    EXPERTD_RETURN_IF_ERROR(About(index_path.string(), CheckInside(shard)));
    if (OpenShard(shard).ok()) continue;
    for (const std::string& name : listed) shard_of_tensor_[name] = shard;
  }
  return absl::OkStatus();
}

absl::Status TensorStore::OpenShard(const std::string& shard) {
  const auto& file = shards_[shard] = SafetensorsFile::Open(directory_ / shard);
  EXPERTD_RETURN_IF_ERROR(file.status());
  for (const auto& [name, tensor] : file->listed()) shard_of_tensor_[name] = shard;
  return absl::OkStatus();
}

absl::StatusOr<TensorStore::Tensor> TensorStore::Find(const std::string& name) const {
  const auto listed = shard_of_tensor_.find(name);
  if (listed == shard_of_tensor_.end()) {
    return Invalid(directory_.string(), ": the tensor ", name, " is missing");
  }
  const absl::StatusOr<SafetensorsFile>& file = shards_.at(listed->second);
  EXPERTD_RETURN_IF_ERROR(file.status());
  EXPERTD_ASSIGN_OR_RETURN(auto entry, file->Find(name));
  return Tensor{.file = &*file, .entry = std::move(entry)};
}

bool TensorStore::IsEmpty(const std::string& name) const {
  const absl::StatusOr<Tensor> tensor = Find(name);
  return tensor.ok() && tensor->entry.bytes == 0;
}

absl::Status TensorStore::CheckUnchanged() const {
  for (const auto& [shard, file] : shards_) {
    if (file.ok()) EXPERTD_RETURN_IF_ERROR(file->CheckUnchanged());
  }
  return absl::OkStatus();
}

}  // namespace expertd
