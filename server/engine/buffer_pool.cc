#include "server/engine/buffer_pool.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <ranges>
#include <utility>

#include "base/pushback.h"
#include "base/status.h"

namespace expertd {
namespace {

// Longer than a caller waits before it tries again.
constexpr auto kTimeKept = std::chrono::seconds(2);

// Room is kept in a few sizes for each power of two, so that like requests share it.
std::int64_t KeptSizeFor(std::int64_t bytes) {
  constexpr int kSizesPerOctave = 4;
  const auto octave = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(bytes)));
  return RoundUp(bytes, static_cast<int>(octave / kSizesPerOctave));
}

template <typename... Pieces>
absl::Status QueueIsFull(const Pieces&... pieces) {
  return WithPushback(absl::UnavailableError(absl::StrCat("the queue is full", pieces...)),
                      std::chrono::milliseconds(1));
}

}  // namespace

BufferPool::BufferPool(HostMemory memory, std::int64_t bytes)
    : memory_(std::move(memory)), capacity_(bytes), gaps_({{0, bytes}}) {}

absl::StatusOr<std::shared_ptr<std::byte>> BufferPool::Take(std::int64_t bytes, Owner owner,
                                                            Clock::time_point now) {
  bytes = RoundUp(std::max<std::int64_t>(bytes, 1), kAlignment);
  if (bytes > capacity_) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the request and its reply need ", bytes, " bytes, and the whole queue holds ", capacity_));
  }
  MutexLock lock(mutex_);
  const auto owned = held_.find(owner);
  const std::int64_t held = owned == held_.end() ? 0 : owned->second;
  if (held > 0 && std::max(held + bytes, capacity_ / 8) > capacity_ - in_use_ - bytes) {
    return QueueIsFull(" for this connection, which holds ", held, " of its ", capacity_, " bytes");
  }
  const std::int64_t ceiling = CeilingFor(bytes, now);
  // The lowest gap, so that a light load keeps reusing the same warm pages.
  const auto gap = std::ranges::find_if(gaps_, [&](const auto& g) { return g.second >= bytes; });
  const bool fits = gap != gaps_.end() && gap->first + bytes <= ceiling;
  if (!fits || (now < last_refusal_ + kTimeKept && kept_.contains(KeptSizeFor(bytes)))) {
    kept_[KeptSizeFor(bytes)] = now + kTimeKept;
  }
  if (!fits) {
    last_refusal_ = now;
    return QueueIsFull(": ", in_use_, " of ", capacity_, " bytes are in use, and this call needs ",
                       bytes);
  }
  held_[owner] += bytes;
  const std::int64_t offset = gap->first;
  if (gap->second > bytes) gaps_.emplace(offset + bytes, gap->second - bytes);
  gaps_.erase(gap);
  in_use_ += bytes;
  lock.Unlock();
  return std::shared_ptr<std::byte>(memory_.get() + offset,
                                    [pool = shared_from_this(), offset, bytes, owner](std::byte*) {
                                      pool->Return(offset, bytes, owner);
                                    });
}

std::int64_t BufferPool::CeilingFor(std::int64_t bytes, Clock::time_point now) {
  std::erase_if(kept_, [&](const auto& room) { return room.second < now; });
  std::int64_t ceiling = capacity_;
  for (const std::int64_t size : kept_ | std::views::keys | std::views::reverse) {
    if (size <= KeptSizeFor(bytes)) break;
    // No size is shut out altogether.
    if (ceiling - size >= std::max(bytes, capacity_ / 4)) ceiling -= size;
  }
  return ceiling;
}

bool BufferPool::IsShort(Clock::time_point now) const {
  const MutexLock lock(mutex_);
  return in_use_ > capacity_ / 2 || now < last_refusal_ + kTimeKept;
}

void BufferPool::Return(std::int64_t offset, std::int64_t bytes, Owner owner) {
  const MutexLock lock(mutex_);
  held_[owner] -= bytes;
  if (held_[owner] == 0) held_.erase(owner);
  in_use_ -= bytes;
  const auto gap = gaps_.emplace(offset, bytes).first;
  const auto absorb_next = [&](auto left) {
    mutex_.AssertHeld();
    const auto right = std::next(left);
    if (right == gaps_.end() || left->first + left->second != right->first) return;
    left->second += right->second;
    gaps_.erase(right);
  };
  absorb_next(gap);
  if (gap != gaps_.begin()) absorb_next(std::prev(gap));
}

std::int64_t BufferPool::bytes_in_use() const {
  const MutexLock lock(mutex_);
  return in_use_;
}

}  // namespace expertd
