// Reading and writing safetensors files.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "expertd/tensor.h"

namespace expertd {

// An open file whose header has been checked against its size. Reads are thread-safe, and go
// through pread, so a file cut short later gives an error where a mapping would give SIGBUS.
class SafetensorsFile {
 public:
  struct Entry {
    DType dtype = DType::kBF16;
    Shape shape;
    std::int64_t offset = 0;  // From the start of the file.
    std::int64_t bytes = 0;
  };
  // A tensor as the header has it, of any dtype. `entry.dtype` is not set.
  struct Listed {
    std::string dtype;
    Entry entry;
  };

  static absl::StatusOr<SafetensorsFile> Open(const std::filesystem::path& path);

  std::vector<std::string> Names() const;
  const std::map<std::string, Listed>& listed() const { return tensors_; }

  // Fails if the tensor is absent, has a dtype that expertd lacks, or is not as large as its shape.
  absl::StatusOr<Entry> Find(const std::string& name) const;

  // Fills `out` from `offset` bytes into the tensor.
  absl::Status Read(const Entry& entry, std::int64_t offset, std::span<std::byte> out) const;

 private:
  struct Closer {
    void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
  };

  SafetensorsFile() = default;
  absl::Status ReadHeader();
  absl::Status ReadAt(std::int64_t offset, std::span<std::byte> out) const;

  std::string path_;
  std::unique_ptr<std::FILE, Closer> file_;
  std::map<std::string, Listed> tensors_;
};

using TensorList = std::vector<std::pair<std::string, SafetensorsFile::Listed>>;

// All that comes before the data, in a file that holds these tensors in this order.
std::string SafetensorsHeader(const TensorList& tensors);

// Replaces `path` only once the whole file is written.
absl::Status WriteSafetensors(const std::filesystem::path& path,
                              const std::map<std::string, TensorView>& tensors);

}  // namespace expertd
