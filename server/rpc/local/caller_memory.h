// The regions of shared memory that local callers have given the server.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>

#include "base/shared_memory.h"
#include "kernels/backend.h"

namespace expertd {

// Maps and pins regions, up to a total. It must be owned by a shared_ptr: regions keep it alive.
class CallerMemory : public std::enable_shared_from_this<CallerMemory> {
 public:
  // The bytes that one caller has mapped.
  using Account = std::shared_ptr<std::atomic<std::int64_t>>;

  // It may be destroyed on any thread.
  class Region {
   public:
    Region(std::shared_ptr<CallerMemory> memory, Account account, Mapping mapping,
           Backend::Pin pin);
    ~Region();
    Region(const Region&) = delete;
    Region& operator=(const Region&) = delete;

    std::span<std::byte> bytes() const { return mapping_.bytes(); }

   private:
    void Charge(int sign) const;

    const std::shared_ptr<CallerMemory> memory_;
    const Account account_;
    const Mapping mapping_;
    const Backend::Pin pin_;
  };

  // `backend` must outlive the calls to Map.
  CallerMemory(const Backend& backend, std::int64_t capacity)
      : backend_(backend), capacity_(capacity) {}

  // A caller gets no more than it leaves free. One thread at a time may call this.
  absl::StatusOr<std::shared_ptr<const Region>> Map(const FileDescriptor& file,
                                                    const Account& account);

  std::int64_t bytes_mapped() const { return bytes_; }

 private:
  const Backend& backend_;
  const std::int64_t capacity_;
  std::atomic<std::int64_t> bytes_ = 0;
  std::atomic<int> regions_ = 0;
};

}  // namespace expertd
