// Memory that one process makes, and passes to another as a descriptor.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "absl/status/statusor.h"
#include "base/file_descriptor.h"

namespace expertd {

// A memfd of zeros, with all its pages, whose size is sealed.
absl::StatusOr<FileDescriptor> CreateSharedMemory(std::int64_t bytes);

// Fails unless `file` is such memory. Touching a mapping of any other file could raise SIGBUS.
absl::StatusOr<std::int64_t> SizeOfSharedMemory(const FileDescriptor& file);

class Mapping {
 public:
  // For reading and writing. With no file, the memory is private.
  static absl::StatusOr<Mapping> Of(const FileDescriptor& file, std::int64_t bytes);

  Mapping() = default;
  Mapping(Mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  std::span<std::byte> bytes() const { return bytes_; }

  // Puts the pages of `other`, which has the same size, at this one's address, in one step.
  absl::Status Replace(Mapping other) const;

 private:
  std::span<std::byte> bytes_;
};

}  // namespace expertd
