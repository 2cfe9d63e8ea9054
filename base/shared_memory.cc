#include "base/shared_memory.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "base/status.h"

namespace expertd {
namespace {

absl::Status CannotGet(std::int64_t bytes) {
  const std::string cause = ErrnoText();
  return absl::ResourceExhaustedError(
      absl::StrCat("cannot get ", bytes, " bytes of shared memory: ", cause));
}

}  // namespace

absl::StatusOr<FileDescriptor> CreateSharedMemory(std::int64_t bytes) {
  FileDescriptor file(memfd_create("expertd", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || fallocate(file.get(), 0, 0, bytes) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return CannotGet(bytes);
  }
  return file;
}

absl::StatusOr<std::int64_t> SizeOfSharedMemory(const FileDescriptor& file) {
  const int seals = fcntl(file.get(), F_GET_SEALS);
  struct statfs system = {};
  struct stat facts = {};
  // Huge pages can be sealed too, and can run out.
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstatfs(file.get(), &system) != 0 ||
      system.f_type != TMPFS_MAGIC || fstat(file.get(), &facts) != 0) {
    return Invalid("expected a memfd that is sealed against shrinking");
  }
  // Missing pages would count against the process that touches them first.
  if (facts.st_blocks * S_BLKSIZE < facts.st_size)
    return Invalid("expected a memfd that has all its pages");
  return facts.st_size;
}

absl::StatusOr<Mapping> Mapping::Of(const FileDescriptor& file, std::int64_t bytes) {
  const int flags = MAP_POPULATE | (file ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS);
  void* const memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, file.get(), 0);
  if (memory == MAP_FAILED) return CannotGet(bytes);
  Mapping mapping;
  mapping.bytes_ = {static_cast<std::byte*>(memory), static_cast<std::size_t>(bytes)};
  return mapping;
}

Mapping::~Mapping() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

absl::Status Mapping::Replace(Mapping other) const {
  if (mremap(other.bytes_.data(), bytes_.size(), bytes_.size(), MREMAP_MAYMOVE | MREMAP_FIXED,
             bytes_.data()) == MAP_FAILED) {
    return CannotGet(std::ssize(bytes_));
  }
  other.bytes_ = {};
  return absl::OkStatus();
}

}  // namespace expertd
