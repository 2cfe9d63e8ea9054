// Reading and writing safetensors files.
#pragma once

#include <sys/stat.h>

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

// An open file whose tensors are known to cover its data exactly. Reads are thread-safe, and fail
// once the file has been written to. They use pread: a mapping would give SIGBUS on a shortened
// file.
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

  // Fails if the file's size or times show a write since it was opened. To rename another file over
  // it is no write: this one stays whole.
  absl::Status CheckUnchanged() const;

 private:
  struct Closer {
    void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
  };

  SafetensorsFile() = default;
  absl::Status ReadHeader();
  absl::Status CheckCoverage(std::int64_t data_start) const;
  absl::Status ReadAt(std::int64_t offset, std::span<std::byte> out) const;

  std::string path_;
  std::unique_ptr<std::FILE, Closer> file_;
  struct stat opened_ = {};
  std::map<std::string, Listed> tensors_;
};

using TensorList = std::vector<std::pair<std::string, SafetensorsFile::Listed>>;

// All that comes before the data, in a file that holds these tensors in this order.
std::string SafetensorsHeader(const TensorList& tensors);

// Replaces `path` only once the whole file is written.
absl::Status WriteSafetensors(const std::filesystem::path& path,
                              const std::map<std::string, TensorView>& tensors);

}  // namespace expertd
