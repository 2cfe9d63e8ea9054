// cp.async: a thread's own copies from global to shared memory. Ampere and later.
#pragma once

#include <cstdint>

namespace expertd::gpu {

// Predicated. An `if` would become a branch, which costs several instructions a copy.
template <int kBytes>
__device__ void CopyAsyncIf(bool wanted, std::uint32_t shared, const void* global) {
#define EXPERTD_COPY(CACHE)                                                  \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %3, 0;\n@p cp.async." CACHE \
               ".shared.global [%0], [%1], %2;\n}" ::"r"(shared),            \
               "l"(global), "n"(kBytes), "r"(static_cast<int>(wanted))       \
               : "memory")
  if constexpr (kBytes == 16) {
    EXPERTD_COPY("cg");  // Only this size can bypass L1.
  } else {
    EXPERTD_COPY("ca");
  }
#undef EXPERTD_COPY
}

__device__ inline void CommitAsyncCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns when at most kPending of this thread's committed groups of copies are unfinished.
template <int kPending>
__device__ void AwaitAsyncCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace expertd::gpu
