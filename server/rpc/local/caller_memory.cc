#include "server/rpc/local/caller_memory.h"

#include <utility>

#include "base/status.h"

namespace expertd {
namespace {

// A quarter of the mappings that Linux allows a process by default.
constexpr std::size_t kMostRegions = 1 << 14;

}  // namespace

absl::StatusOr<std::shared_ptr<const CallerMemory::Region>> CallerMemory::Map(
    const FileDescriptor& file, const Account& account) {
  EXPERTD_ASSIGN_OR_RETURN(const std::int64_t bytes, SizeOfSharedMemory(file));
  const MutexLock lock(mutex_);
  if (bytes > (capacity_ - bytes_ - *account) / 2 || regions_.size() >= kMostRegions) {
    return absl::ResourceExhaustedError(
        absl::StrCat("callers have shared ", bytes_.load(), " of ", capacity_, " bytes, this one ",
                     account->load(), ", and it offers ", bytes, " more"));
  }
  EXPERTD_ASSIGN_OR_RETURN(Mapping mapping, Mapping::Of(file, bytes));
  EXPERTD_ASSIGN_OR_RETURN(Backend::Pin pin, backend_.PinHost(mapping.bytes()));
  bytes_ += bytes;
  *account += bytes;
  return regions_.emplace_back(
      std::make_shared<const Region>(account, std::move(mapping), std::move(pin)));
}

void CallerMemory::FreeUnused() {
  std::vector<std::shared_ptr<const Region>> unused;  // Freed after the lock.
  const MutexLock lock(mutex_);
  for (auto& region : regions_) {
    if (region.use_count() > 1) continue;
    bytes_ -= std::ssize(region->bytes());
    *region->account -= std::ssize(region->bytes());
    unused.push_back(std::move(region));
  }
  std::erase(regions_, nullptr);
}

}  // namespace expertd
