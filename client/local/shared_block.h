// The memory of a SharedBuffer.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "base/mutex.h"
#include "base/shared_memory.h"

namespace expertd {

// A number that no other region of this process has had.
std::uint64_t NewRegionNumber();

// Thread-safe.
class SharedBlock {
 public:
  // The pages behind a block.
  struct Region {
    std::uint64_t number = NewRegionNumber();
    FileDescriptor file;
  };

  static absl::StatusOr<std::shared_ptr<SharedBlock>> Create(std::int64_t bytes);

  // The block that has all of `bytes`, or null.
  static std::shared_ptr<SharedBlock> Holding(std::span<const std::byte> bytes);

  ~SharedBlock();
  SharedBlock(const SharedBlock&) = delete;
  SharedBlock& operator=(const SharedBlock&) = delete;

  std::span<std::byte> bytes() const { return mapping_.bytes(); }

  // Null if the block can no longer be shared.
  std::shared_ptr<const Region> region() const;

  // Moves the contents to new pages at the same address, out of reach of a server that may still
  // write to the old ones. Nothing in this process may be writing to it.
  void Renew();

 private:
  SharedBlock(Mapping mapping, FileDescriptor file);

  const Mapping mapping_;
  mutable Mutex mutex_;
  std::shared_ptr<const Region> region_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd
