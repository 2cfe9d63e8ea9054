// Memory for a tensor that a server on this host can use in place.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "expertd/client.h"

namespace expertd {

class SharedBlock;

// It is ordinary memory to the caller, and suits any client and target. To a `unix:` target, calls
// after the first send hidden states from it with no copy. They receive an output with no copy if
// that fills the buffer exactly. Copies of a SharedBuffer are the same memory.
class SharedBuffer {
 public:
  // Gives it new memory, of zeros. That is slow, so keep a buffer for many calls.
  Status Allocate(std::size_t bytes);

  std::span<std::byte> bytes() const;

 private:
  std::shared_ptr<SharedBlock> block_;
};

}  // namespace expertd
