// Gives freed memory back to the system.
#pragma once

#include <malloc.h>

#include <cstdint>

#include "base/host_limits.h"

namespace expertd {

// glibc keeps what each thread once held, so under overload a process would creep up to several
// times what it holds at any moment. A little is worth keeping, since new pages are slow.
class HeapTrimmer {
 public:
  // Call it a few times a second.
  void TrimIfGrown() {
    constexpr std::int64_t kKeptBytes = 256 << 20;
    if (ResidentBytes() < trimmed_bytes_ + kKeptBytes) return;
    malloc_trim(0);
    trimmed_bytes_ = ResidentBytes();
  }

 private:
  std::int64_t trimmed_bytes_ = ResidentBytes();
};

}  // namespace expertd
