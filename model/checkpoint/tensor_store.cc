#include "model/checkpoint/tensor_store.h"

#include <system_error>
#include <utility>

#include "base/status.h"
#include "model/checkpoint/config.h"

namespace expertd {
namespace {

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

}  // namespace

absl::StatusOr<TensorStore> TensorStore::Open(const std::filesystem::path& directory) {
  TensorStore store;
  store.directory_ = directory;
  std::error_code ignored;
  // A snapshot's link counts even if it dangles, so that the error is about the link.
  const auto listed = [&](const char* name) {
    return std::filesystem::exists(std::filesystem::symlink_status(directory / name, ignored));
  };
  // Where both exist, transformers too takes the single file.
  if (listed(kSingleFile)) {
    EXPERTD_ASSIGN_OR_RETURN(auto file, SafetensorsFile::Open(directory / kSingleFile));
    for (const std::string& name : file.Names()) store.shard_of_tensor_[name] = kSingleFile;
    store.shards_.emplace(kSingleFile, std::move(file));
    return store;
  }
  const std::filesystem::path index_path = directory / kIndexFile;
  if (!listed(kIndexFile)) {
    return Invalid(directory.string(), " holds neither ", kSingleFile, " nor ", kIndexFile);
  }
  EXPERTD_ASSIGN_OR_RETURN(const nlohmann::json index, ReadJsonObject(index_path));
  try {
    index.at("weight_map").get_to(store.shard_of_tensor_);
  } catch (const nlohmann::json::exception& error) {
    return Invalid(index_path.string(), ": no usable weight_map: ", error.what());
  }
  for (const auto& [name, shard] : store.shard_of_tensor_) {
    const std::filesystem::path path = std::filesystem::path(shard).lexically_normal();
    if (path.empty() || path.is_absolute() || *path.begin() == "..") {
      return Invalid(index_path.string(), ": the shard '", shard, "' lies outside the checkpoint");
    }
  }
  return store;
}

std::vector<std::string> TensorStore::NamesStartingWith(const std::string& prefix) const {
  std::vector<std::string> names;
  for (auto it = shard_of_tensor_.lower_bound(prefix);
       it != shard_of_tensor_.end() && it->first.starts_with(prefix); ++it) {
    names.push_back(it->first);
  }
  return names;
}

absl::StatusOr<TensorStore::Tensor> TensorStore::Find(const std::string& name) {
  const auto listed = shard_of_tensor_.find(name);
  if (listed == shard_of_tensor_.end()) {
    return Invalid(directory_.string(), ": the tensor ", name, " is missing");
  }
  auto shard = shards_.find(listed->second);
  if (shard == shards_.end()) {
    EXPERTD_ASSIGN_OR_RETURN(auto file, SafetensorsFile::Open(directory_ / listed->second));
    shard = shards_.emplace(listed->second, std::move(file)).first;
  }
  EXPERTD_ASSIGN_OR_RETURN(auto entry, shard->second.Find(name));
  return Tensor{.file = &shard->second, .entry = std::move(entry)};
}

}  // namespace expertd
