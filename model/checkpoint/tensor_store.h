// The tensors of a checkpoint, whether in one file or in shards.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tensor/safetensors.h"

namespace expertd {

class TensorStore {
 public:
  // Valid while the store lives.
  struct Tensor {
    const SafetensorsFile* file = nullptr;
    SafetensorsFile::Entry entry;
  };

  static absl::StatusOr<TensorStore> Open(const std::filesystem::path& directory);

  bool Has(const std::string& name) const { return shard_of_tensor_.contains(name); }
  std::vector<std::string> NamesStartingWith(const std::string& prefix) const;
  // Each tensor's file, relative to the checkpoint's folder.
  const std::map<std::string, std::string>& shard_of_tensor() const { return shard_of_tensor_; }

  // Opens the tensor's shard if need be. Shards that hold nothing asked for may be absent.
  absl::StatusOr<Tensor> Find(const std::string& name);

 private:
  std::filesystem::path directory_;
  std::map<std::string, std::string> shard_of_tensor_;
  std::map<std::string, SafetensorsFile> shards_;
};

}  // namespace expertd
