// The regions of shared memory that local callers have given the server.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "base/mutex.h"
#include "base/periodic_task.h"
#include "base/shared_memory.h"
#include "kernels/backend.h"

namespace expertd {

// Maps and pins regions, up to a total. It frees them on a thread of its own, since that is slow
// and their last user may be the device's thread.
class CallerMemory {
 public:
  // The bytes that one caller has mapped.
  using Account = std::shared_ptr<std::atomic<std::int64_t>>;

  struct Region {
    std::span<std::byte> bytes() const { return mapping.bytes(); }

    Account account;
    Mapping mapping;
    Backend::Pin pin;
  };

  // `backend` must outlive this.
  CallerMemory(const Backend& backend, std::int64_t capacity)
      : backend_(backend), capacity_(capacity) {}

  // A caller gets no more than it leaves free. One thread at a time may call this.
  absl::StatusOr<std::shared_ptr<const Region>> Map(const FileDescriptor& file,
                                                    const Account& account);

  std::int64_t bytes_mapped() const { return bytes_; }

 private:
  static constexpr auto kTimeBetweenFrees = std::chrono::milliseconds(100);

  void FreeUnused();

  const Backend& backend_;
  const std::int64_t capacity_;
  std::atomic<std::int64_t> bytes_ = 0;
  Mutex mutex_;
  std::vector<std::shared_ptr<const Region>> regions_ ABSL_GUARDED_BY(mutex_);
  PeriodicTask freeing_{kTimeBetweenFrees, [this] { FreeUnused(); }};
};

}  // namespace expertd
