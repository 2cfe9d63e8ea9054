#include "server/engine/buffer_pool.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/status.h"

namespace expertd {

BufferPool::BufferPool(HostMemory memory, std::int64_t bytes)
    : memory_(std::move(memory)), capacity_(bytes), gaps_({{0, bytes}}) {}

absl::StatusOr<std::shared_ptr<std::byte>> BufferPool::Take(std::int64_t bytes, Owner owner) {
  bytes = RoundUp(std::max<std::int64_t>(bytes, 1), kAlignment);
  if (bytes > capacity_) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the request and its reply need ", bytes, " bytes, and the whole queue holds ", capacity_));
  }
  MutexLock lock(mutex_);
  // The lowest gap, so that a light load keeps reusing the same warm pages.
  const auto gap = std::ranges::find_if(gaps_, [&](const auto& g) { return g.second >= bytes; });
  if (gap == gaps_.end()) {
    return absl::UnavailableError(absl::StrCat("the queue is full: ", in_use_, " of ", capacity_,
                                               " bytes are in use, and this call needs ", bytes));
  }
  std::int64_t& held = held_[owner];
  if (held > 0 && held + bytes > capacity_ - in_use_ - bytes) {
    return absl::UnavailableError(
        absl::StrCat("the queue is full for this connection, which holds ", held, " of its ",
                     capacity_, " bytes"));
  }
  held += bytes;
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
