#include "base/output_file.h"

#include <fcntl.h>
#include <linux/limits.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include <algorithm>
#include <cstdio>
#include <optional>
#include <random>
#include <string>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "base/file_descriptor.h"
#include "base/status.h"

// The helpers return whether they succeeded, and otherwise leave the reason in errno.
namespace expertd {
namespace {

namespace fs = std::filesystem;

using Parts = std::span<const std::string_view>;

bool Write(const FileDescriptor& file, Parts parts) {
  return std::ranges::all_of(parts, [&](auto part) { return WriteAll(file.get(), part); });
}

// The name that `path` leads to, which need not exist. Nothing if it leads to a descriptor, as
// /dev/stdout does: whoever holds that would never see a new file.
std::optional<fs::path> FollowLinks(fs::path path) {
  std::error_code error;
  while (fs::is_symlink(path, error)) {
    const fs::path folder = fs::canonical(fs::absolute(path).parent_path());
    if (folder.string().starts_with("/proc/")) return std::nullopt;
    path = folder / fs::read_symlink(path);
  }
  return path;
}

bool CopyPermissions(const FileDescriptor& from, const struct stat& status,
                     const FileDescriptor& to) {
  constexpr const char* kAccessList = "system.posix_acl_access";
  std::string list(XATTR_SIZE_MAX, '\0');
  const ssize_t size = fgetxattr(from.get(), kAccessList, list.data(), list.size());
  if (size < 0) fremovexattr(to.get(), kAccessList);  // One that it inherited from its folder.
  return fchown(to.get(), status.st_uid, status.st_gid) == 0 &&
         fchmod(to.get(), status.st_mode & ALLPERMS) == 0 &&
         (size < 0 || fsetxattr(to.get(), kAccessList, list.data(), size, 0) == 0);
}

// For a file that no other can stand in for. The space comes first, so that a full disk is found
// before anything is lost.
bool Overwrite(const FileDescriptor& file, const struct stat& status, Parts parts) {
  off_t bytes = 0;
  for (const std::string_view part : parts) bytes += std::ssize(part);
  if (const int error = bytes > 0 ? posix_fallocate(file.get(), 0, bytes) : 0; error != 0) {
    if (ftruncate(file.get(), status.st_size) == 0) errno = error;
    return false;
  }
  return Write(file, parts) && ftruncate(file.get(), bytes) == 0;
}

// Writes a draft beside `path`, and renames it. `old` is the file that is there, if any.
bool Replace(const fs::path& path, const FileDescriptor& old, const struct stat& status,
             Parts parts) {
  const fs::path name = path.parent_path() / absl::StrCat(".expertd-", std::random_device()());
  const FileDescriptor draft(open(name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                                  old ? S_IRUSR | S_IWUSR : DEFFILEMODE));
  if (!draft) return old && Overwrite(old, status, parts);
  {
    const absl::Cleanup discard = [&] {
      const int reason = errno;
      unlink(name.c_str());
      errno = reason;
    };
    if (!Write(draft, parts) || fsync(draft.get()) != 0) return false;
    const bool stands_in = !old || (status.st_nlink == 1 && CopyPermissions(old, status, draft));
    if (stands_in && std::rename(name.c_str(), path.c_str()) == 0) return true;
  }
  // It has hard links or another owner, or is mounted into a container.
  return old && ftruncate(draft.get(), 0) == 0 && Overwrite(old, status, parts);
}

}  // namespace

absl::Status WriteOutputFile(const fs::path& path, Parts parts) {
  const auto outcome = [&](bool ok) {
    return ok ? absl::OkStatus() : Invalid("cannot write ", path.string(), ": ", ErrnoText());
  };
  const FileDescriptor old(open(path.c_str(), O_WRONLY | O_CLOEXEC));
  struct stat status = {};
  if (old ? fstat(old.get(), &status) != 0 : errno != ENOENT) return outcome(false);
  if (old && !S_ISREG(status.st_mode)) return outcome(Write(old, parts));
  const std::optional<fs::path> target = FollowLinks(path);
  return outcome(target ? Replace(*target, old, status, parts) : Overwrite(old, status, parts));
}

}  // namespace expertd
