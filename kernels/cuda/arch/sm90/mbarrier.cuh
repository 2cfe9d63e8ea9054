// A barrier in shared memory that counts threads' arrivals and copies' bytes.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "kernels/cuda/arch/sm90/cluster.cuh"
#include "kernels/cuda/common/memory_access.cuh"
#include "kernels/cuda/common/warp.cuh"

namespace expertd::gpu {

// A phase completes when all its arrivals and expected bytes are in, and the next then begins.
// Waits name a phase by its parity. A new barrier counts as having completed one of parity 1.
class Mbarrier {
 public:
  __device__ void Init(int arrivals) { cuda::ptx::mbarrier_init(&state_, arrivals); }

  __device__ void Arrive() { cuda::ptx::mbarrier_arrive(&state_); }

  // One arrival for the whole warp, once every lane has got here.
  __device__ void ArriveAsWarp() {
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) Arrive();
  }

  // Arrives, and holds the phase open until TMA or SendTo has delivered `bytes`.
  __device__ void ArriveExpecting(int bytes) {
    cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                         cuda::ptx::space_shared, &state_, bytes);
  }

  // Arrives later, when this thread's cp.async copies so far have landed. cuda::ptx's form of it
  // leaves out the address space.
  __device__ void ArriveAfterCopies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  __device__ void Wait(int parity) {
    while (!cuda::ptx::mbarrier_try_wait_parity(&state_, parity)) {
    }
  }

  // Wait, for a thread that would otherwise spin for long and take issue slots from the others.
  __device__ void WaitAsleep(int parity) {
    constexpr int kSleepNanoseconds = 256;
    while (!cuda::ptx::mbarrier_test_wait_parity(&state_, parity)) __nanosleep(kSleepNanoseconds);
  }

  // In a cluster of two: arrives at the other CTA's copy of this barrier, and waits for that CTA to
  // arrive here. Only shared memory is ordered, since a full release would take a trip to L2.
  __device__ void SyncWithPeerCta(int parity) {
    namespace ptx = cuda::ptx;
    ptx::fence_sync_restrict(ptx::sem_release, ptx::space_shared, ptx::scope_cluster);
    ptx::mbarrier_arrive(ptx::sem_relaxed, ptx::scope_cluster, ptx::space_cluster,
                         InCta(ClusterRank() ^ 1, &state_));
    while (!ptx::mbarrier_try_wait_parity(ptx::sem_relaxed, ptx::scope_cluster, &state_, parity)) {
    }
    ptx::fence_sync_restrict(ptx::sem_acquire, ptx::space_cluster, ptx::scope_cluster);
  }

  // Stores `value` in CTA `rank` of the cluster, whose copy of this barrier counts the bytes.
  __device__ void SendTo(int rank, int* place, int value) {
    cuda::ptx::st_async(InCta(rank, place), value, InCta(rank, &state_));
  }

  __device__ std::uint32_t address() const { return SharedAddress(&state_); }

 private:
  std::uint64_t state_;
};

}  // namespace expertd::gpu
