#include "server/rpc/local/caller_memory.h"

#include <utility>

#include "base/status.h"

namespace expertd {
namespace {

// A quarter of the mappings that Linux allows a process by default.
constexpr int kMostRegions = 1 << 14;

}  // namespace

CallerMemory::Region::Region(std::shared_ptr<CallerMemory> memory, Account account, Mapping mapping,
                             Backend::Pin pin)
    : memory_(std::move(memory)),
      account_(std::move(account)),
      mapping_(std::move(mapping)),
      pin_(std::move(pin)) {
  Charge(1);
}

CallerMemory::Region::~Region() { Charge(-1); }

void CallerMemory::Region::Charge(int sign) const {
  memory_->regions_ += sign;
  memory_->bytes_ += sign * std::ssize(bytes());
  *account_ += sign * std::ssize(bytes());
}

absl::StatusOr<std::shared_ptr<const CallerMemory::Region>> CallerMemory::Map(
    const FileDescriptor& file, const Account& account) {
  EXPERTD_ASSIGN_OR_RETURN(const std::int64_t bytes, SizeOfSharedMemory(file));
  if (bytes > (capacity_ - bytes_ - *account) / 2 || regions_ >= kMostRegions) {
    return absl::ResourceExhaustedError(
        absl::StrCat("callers have shared ", bytes_.load(), " of ", capacity_, " bytes, this one ",
                     account->load(), ", and it offers ", bytes, " more"));
  }
  EXPERTD_ASSIGN_OR_RETURN(Mapping mapping, Mapping::Of(file, bytes));
  EXPERTD_ASSIGN_OR_RETURN(Backend::Pin pin, backend_.PinHost(mapping.bytes()));
  return std::make_shared<const Region>(shared_from_this(), account, std::move(mapping),
                                        std::move(pin));
}

}  // namespace expertd
