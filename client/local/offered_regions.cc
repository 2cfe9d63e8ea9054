#include "client/local/offered_regions.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "net/unix_socket.h"

namespace expertd {
namespace {

using local::Notice;

constexpr std::uint64_t kSmallestStaging = 64 << 10;
// Sizes are rounded up to this part of a power of two, so that like requests share regions.
constexpr std::uint64_t kSizesPerOctave = 4;
constexpr auto kTimeStagingIsKept = std::chrono::seconds(30);
constexpr int kMostUnanswered = 16;
constexpr auto kPauseAfterRefusal = std::chrono::seconds(5);

std::int64_t StagingSizeFor(std::uint64_t bytes) {
  const std::uint64_t step = std::max(std::bit_floor(bytes) / kSizesPerOctave, kSmallestStaging);
  return static_cast<std::int64_t>((bytes / step + 1) * step);
}

bool Send(const FileDescriptor& socket, const Notice& notice, const FileDescriptor& file = {}) {
  return SendMessage(socket, std::as_bytes(std::span(&notice, 1)), file);
}

}  // namespace

bool OfferedRegions::Offer(std::uint64_t number, const FileDescriptor& file) {
  if (!Send(socket_, {.kind = Notice::Kind::kOffer, .region = number}, file)) return false;
  ++unanswered_;
  return true;
}

void OfferedRegions::RecordAnswer(const Notice& answer) {
  --unanswered_;
  const auto found = offered_.find(answer.region);
  if (found == offered_.end()) return;
  if (answer.kind != Notice::Kind::kAccept) {
    offered_.erase(found);
    next_offer_ = Clock::now() + kPauseAfterRefusal;
    return;
  }
  found->second.accepted = true;
  if (const std::span bytes = found->second.staging.bytes(); !bytes.empty()) {
    Return({answer.region, bytes});
  }
}

std::optional<OfferedRegions::Staging> OfferedRegions::TakeStaging(std::int64_t bytes) {
  const auto smallest = free_staging_.lower_bound(bytes);
  if (smallest == free_staging_.end()) {
    OfferStaging(StagingSizeFor(bytes));
    return std::nullopt;
  }
  const std::uint64_t number = free_staging_.extract(smallest).mapped();
  return Staging{number, offered_.at(number).staging.bytes()};
}

void OfferedRegions::Return(const Staging& staging) {
  // First among its size, so that a light load keeps reusing the same warm pages.
  const std::int64_t size = std::ssize(staging.bytes);
  free_staging_.emplace_hint(free_staging_.lower_bound(size), size, staging.number);
  offered_.at(staging.number).last_used = Clock::now();
}

void OfferedRegions::OfferStaging(std::int64_t bytes) {
  if (!MayOffer()) return;
  const auto file = CreateSharedMemory(bytes);
  auto mapping = file.ok() ? Mapping::Of(*file, bytes) : file.status();
  const std::uint64_t number = NewRegionNumber();
  if (mapping.ok() && Offer(number, *file)) offered_[number].staging = *std::move(mapping);
}

bool OfferedRegions::Share(const std::shared_ptr<const SharedBlock::Region>& region) {
  if (const auto found = offered_.find(region->number); found != offered_.end()) {
    return found->second.accepted;
  }
  if (MayOffer() && Offer(region->number, region->file)) offered_[region->number].of_block = region;
  return false;
}

bool OfferedRegions::MayOffer() const {
  return unanswered_ < kMostUnanswered && Clock::now() >= next_offer_;
}

void OfferedRegions::WithdrawUnused() {
  const auto withdraw = [&](std::uint64_t number) {
    return Send(socket_, {.kind = Notice::Kind::kWithdraw, .region = number});
  };
  std::erase_if(offered_, [&](const auto& entry) {
    const Offered& region = entry.second;
    return region.staging.bytes().empty() && region.of_block.expired() && withdraw(entry.first);
  });
  const Clock::time_point long_ago = Clock::now() - kTimeStagingIsKept;
  std::erase_if(free_staging_, [&](const auto& entry) {
    const std::uint64_t number = entry.second;
    return offered_.at(number).last_used < long_ago && withdraw(number) &&
           offered_.erase(number) > 0;
  });
}

}  // namespace expertd
