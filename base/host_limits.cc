#include "base/host_limits.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"

namespace expertd {
namespace {

namespace fs = std::filesystem;

using Words = std::vector<std::string>;

bool Lists(const std::string& list, const char* item) {
  return std::ranges::contains(Words(absl::StrSplit(list, ',')), item);
}

// This process's place in the version 1 hierarchy of `controller`, or with "" in that of version 2.
std::optional<fs::path> OwnCgroup(const char* controller) {
  std::ifstream file("/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const Words fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() == 3 && Lists(fields[1], controller)) return fields[2];
  }
  return std::nullopt;
}

// mountinfo writes spaces and backslashes in octal.
fs::path Unescaped(const std::string& text) {
  std::string path;
  return absl::CUnescape(text, &path) ? path : text;
}

// The folders of this process's cgroup and of those above it, since the limits of all apply. A
// mount may show only a part of the hierarchy.
std::vector<fs::path> CgroupFolders(const char* controller) {
  std::vector<fs::path> folders;
  std::ifstream mounts("/proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    // ID PARENT DEVICE ROOT MOUNT_POINT ... TYPE SOURCE OPTIONS
    const Words fields = absl::StrSplit(line, ' ');
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    if (type != "cgroup2" && (type != "cgroup" || !Lists(fields.back(), controller))) continue;
    const std::optional<fs::path> own = OwnCgroup(type == "cgroup" ? controller : "");
    if (!own) continue;
    folders.push_back(Unescaped(fields[4]));
    for (const fs::path& name : own->lexically_relative(Unescaped(fields[3]))) {
      if (name == "." || name == "..") break;
      folders.push_back(folders.back() / name);
    }
  }
  return folders;
}

// "max" stands for no limit. It fails to parse, as an absent file does.
std::optional<std::int64_t> NumberIn(const fs::path& path) {
  if (std::int64_t number = 0; std::ifstream(path) >> number) return number;
  return std::nullopt;
}

std::optional<std::int64_t> NumberAfter(const char* key, const fs::path& path) {
  std::ifstream file(path);
  std::int64_t number = 0;
  for (std::string word; file >> word;) {
    if (word == key && file >> number) return number;
  }
  return std::nullopt;
}

}  // namespace

int AvailableCores() {
  cpu_set_t allowed;
  std::int64_t cores =
      sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
  for (const fs::path& folder : CgroupFolders("cpu")) {
    std::int64_t quota = 0;
    std::int64_t period = 0;
    if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
      quota = NumberIn(folder / "cpu.cfs_quota_us").value_or(-1);
      period = NumberIn(folder / "cpu.cfs_period_us").value_or(0);
    }
    if (quota > 0 && period > 0) cores = std::clamp<std::int64_t>(quota / period, 1, cores);
  }
  return static_cast<int>(cores);
}

std::int64_t AvailableMemoryBytes() {
  constexpr std::int64_t kNoLimit = std::numeric_limits<std::int64_t>::max();
  const std::optional<std::int64_t> kib = NumberAfter("MemAvailable:", "/proc/meminfo");
  std::int64_t bytes = kib ? *kib * 1024 : kNoLimit;
  for (const fs::path& folder : CgroupFolders("memory")) {
    const fs::path stat = folder / "memory.stat";
    // Above memory.high a process lives, but crawls. The last covers the cgroups out of sight.
    const std::int64_t limit =
        std::min({NumberIn(folder / "memory.max").value_or(kNoLimit),
                  NumberIn(folder / "memory.high").value_or(kNoLimit),
                  NumberIn(folder / "memory.limit_in_bytes").value_or(kNoLimit),
                  NumberAfter("hierarchical_memory_limit", stat).value_or(kNoLimit)});
    // The page cache does not count, since the kernel takes it back.
    const std::int64_t used =
        NumberAfter("anon", stat).value_or(NumberAfter("total_rss", stat).value_or(0));
    bytes = std::clamp<std::int64_t>(limit - used, 0, bytes);
  }
  return bytes;
}

std::int64_t DescriptorLimit() { return sysconf(_SC_OPEN_MAX); }

void RaiseDescriptorLimit() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace expertd
