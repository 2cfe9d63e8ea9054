#include "server/engine/buffer_pool.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/status.h"

namespace expertd {

BufferPool::BufferPool(HostMemory memory, std::int64_t bytes)
    : memory_(std::move(memory)), capacity_(bytes), gaps_({{0, bytes}}) {}

absl::StatusOr<std::shared_ptr<std::byte>> BufferPool::Take(std::int64_t bytes) {
  bytes = RoundUp(std::max<std::int64_t>(bytes, 1), kAlignment);
  if (bytes > capacity_) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the request and its reply need ", bytes, " bytes, and the whole queue holds ", capacity_));
  }
  std::unique_lock lock(mutex_);
  // The lowest gap, so that a light load keeps reusing the same warm pages.
  const auto gap = std::ranges::find_if(gaps_, [&](const auto& g) { return g.second >= bytes; });
  if (gap == gaps_.end()) {
    return absl::UnavailableError(absl::StrCat("the queue is full: ", in_use_, " of ", capacity_,
                                               " bytes are in use, and this call needs ", bytes));
  }
  const std::int64_t offset = gap->first;
  if (gap->second > bytes) gaps_.emplace(offset + bytes, gap->second - bytes);
  gaps_.erase(gap);
  in_use_ += bytes;
  lock.unlock();
  return std::shared_ptr<std::byte>(
      memory_.get() + offset,
      [pool = shared_from_this(), offset, bytes](std::byte*) { pool->Return(offset, bytes); });
}

void BufferPool::Return(std::int64_t offset, std::int64_t bytes) {
  const std::lock_guard lock(mutex_);
  in_use_ -= bytes;
  const auto gap = gaps_.emplace(offset, bytes).first;
  const auto absorb_next = [&](auto left) {
    const auto right = std::next(left);
    if (right == gaps_.end() || left->first + left->second != right->first) return;
    left->second += right->second;
    gaps_.erase(right);
  };
  absorb_next(gap);
  if (gap != gaps_.begin()) absorb_next(std::prev(gap));
}

std::int64_t BufferPool::bytes_in_use() const {
  const std::lock_guard lock(mutex_);
  return in_use_;
}

}  // namespace expertd
