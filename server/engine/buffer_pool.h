// The memory of all requests that are queued, running or being answered. Its size bounds the queue.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "kernels/backend.h"

namespace expertd {

// Thread-safe. It must be owned by a shared_ptr: buffers keep it alive.
class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  using Owner = std::size_t;

  static constexpr int kAlignment = 256;

  BufferPool(HostMemory memory, std::int64_t bytes);

  // The buffer returns to the pool with its last owner. Fails at once: with UNAVAILABLE if there is
  // no room now, and with RESOURCE_EXHAUSTED if there never could be.
  //
  // An owner that already holds some gets no more than it leaves free, and none of the last eighth,
  // so that it cannot shut others out. After a refusal, room for a buffer of that size is kept from
  // smaller ones, which would otherwise take every gap as it opens.
  absl::StatusOr<std::shared_ptr<std::byte>> Take(std::int64_t bytes, Owner owner = 0,
                                                  Clock::time_point now = Clock::now());

  // Whether it is over half full, or has just lacked the room for a buffer.
  bool IsShort(Clock::time_point now) const;

  std::int64_t capacity() const { return capacity_; }
  std::int64_t bytes_in_use() const;

 private:
  // Where a buffer of this size must end, so as to leave the room that is kept for larger ones.
  std::int64_t CeilingFor(std::int64_t bytes, Clock::time_point now)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Return(std::int64_t offset, std::int64_t bytes, Owner owner);

  const HostMemory memory_;
  const std::int64_t capacity_;
  mutable Mutex mutex_;
  std::map<std::int64_t, std::int64_t> gaps_
      ABSL_GUARDED_BY(mutex_);  // Offset to size; no two touch.
  std::int64_t in_use_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<Owner, std::int64_t> held_ ABSL_GUARDED_BY(mutex_);  // None is zero.
  // The sizes that room is kept for, and until when. It lies at the pool's end, the largest last.
  std::map<std::int64_t, Clock::time_point> kept_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point last_refusal_ ABSL_GUARDED_BY(mutex_) = Clock::time_point::min();
};

}  // namespace expertd
