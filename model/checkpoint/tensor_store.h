// The tensors of a checkpoint, whether in one file or in shards.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "tensor/safetensors.h"

namespace expertd {

// Finds the same tensors as transformers does. The index only says which files are shards: their
// own headers say what they hold, and of two tensors with one name, the later file's counts.
class TensorStore {
 public:
  // Valid while the store lives.
  struct Tensor {
    const SafetensorsFile* file = nullptr;
    SafetensorsFile::Entry entry;
  };

  // `file` is the weights or their index, within `directory`. By default it is the one that
  // transformers would take.
  static absl::StatusOr<TensorStore> Open(const std::filesystem::path& directory,
                                          std::string file = "");

  // Each tensor's file, relative to the checkpoint's folder.
  const std::map<std::string, std::string>& shard_of_tensor() const { return shard_of_tensor_; }

  // A shard that is absent or damaged is an error only here, for the tensors that the index gives
  // it.
  absl::StatusOr<Tensor> Find(const std::string& name) const;

  // Whether the tensor has no elements.
  bool IsEmpty(const std::string& name) const;

  // Fails if any of the files has been written to since it was opened.
  absl::Status CheckUnchanged() const;

 private:
  absl::Status OpenShards(const std::filesystem::path& index_path);
  absl::Status OpenShard(const std::string& shard);

  std::filesystem::path directory_;
  std::map<std::string, std::string> shard_of_tensor_;
  std::map<std::string, absl::StatusOr<SafetensorsFile>> shards_;
};

}  // namespace expertd
