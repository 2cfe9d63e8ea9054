// TMA's bulk copies. They take a plain address and a size, both multiples of 16, and no tensor map.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "kernels/cuda/arch/sm90/mbarrier.cuh"

namespace expertd::gpu {

// Orders ordinary and cp.async writes to shared memory before TMA's and wgmma's accesses.
__device__ inline void FenceAsyncProxy() { cuda::ptx::fence_proxy_async(cuda::ptx::space_shared); }

__device__ inline void TmaPrefetchToL2(const void* first, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
}

// An L2 policy for data that is read once, or more often.
__device__ inline std::uint64_t CachePolicy(bool read_once) {
  std::uint64_t policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

// Copies to the same place in each of the cluster's kCluster CTAs, where `landed` counts the bytes.
// cuda::ptx's form of it takes no cache policy.
template <int kCluster>
__device__ void TmaLoad(void* shared, const void* global, int bytes, Mbarrier& landed,
                        std::uint64_t policy) {
  constexpr std::uint16_t kEveryCta = (1 << kCluster) - 1;
#define EXPERTD_COPY(MULTICAST, MASK)                                                            \
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes" MULTICAST     \
               ".L2::cache_hint [%0], [%1], %2, [%3], " MASK "%4;" ::"r"(SharedAddress(shared)), \
               "l"(global), "r"(bytes), "r"(landed.address()), "l"(policy), "h"(kEveryCta)       \
               : "memory")
  if constexpr (kCluster == 1) {
    EXPERTD_COPY("", "");
  } else {
    EXPERTD_COPY(".multicast::cluster", "%5, ");
  }
#undef EXPERTD_COPY
}

}  // namespace expertd::gpu
