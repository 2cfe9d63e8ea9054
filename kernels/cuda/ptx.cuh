// Inline PTX behind names. The warpgroup product is in wgmma.cuh.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace expertd::gpu {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

__device__ inline std::uint32_t SharedAddress(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

// Lets the stream's next kernel start its prologue while this one runs.
__device__ inline void ReleaseNextKernel() { asm volatile("griddepcontrol.launch_dependents;"); }

// Returns once the stream's previous kernel has finished and its writes are visible.
__device__ inline void AwaitPreviousKernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Null is ignored.
__device__ inline void PrefetchToL2(const void* base, int offset_bytes) {
  if (base == nullptr) return;
  asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(base) + offset_bytes));
}

// __syncthreads for a part of the block.
template <int kThreads>
__device__ void SyncSome() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// Every lane gets the same bits.
__device__ inline float WarpSum(float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// An mbarrier in shared memory.
class Barrier {
 public:
  __device__ void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  __device__ void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // One arrival for the whole warp, once every lane has got here.
  __device__ void ArriveAsWarp() {
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) Arrive();
  }

  // Arrives, and holds the phase open until bulk copies have delivered `bytes`.
  __device__ void ArriveExpecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives later, when this thread's CopyAsync calls so far have landed.
  __device__ void ArriveAfterCopies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  // Returns once the phase of this parity is complete. A new barrier counts as having completed 1.
  __device__ void Wait(int parity) {
    asm volatile(
        "{\n.reg .pred done;\nretry:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry;\n}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  __device__ std::uint32_t address() const { return SharedAddress(&state_); }

 private:
  std::uint64_t state_;
};

// Orders ordinary and cp.async writes to shared memory before bulk copies and warpgroup products.
__device__ inline void FenceAsyncProxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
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

__device__ inline void CopyBulk(void* shared, const void* global, int bytes, Barrier& landed,
                                std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(SharedAddress(shared)),
      "l"(global), "r"(bytes), "r"(landed.address()), "l"(policy)
      : "memory");
}

__device__ inline void CopyAsync16(std::uint32_t shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
}

__device__ inline void CopyAsync4(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(SharedAddress(shared)), "l"(global)
               : "memory");
}

__device__ inline void AwaitAsyncCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ inline void IncrementRelease(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ inline int LoadAcquire(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Every thread of a warpgroup must call these together.
template <int kRegisters>
__device__ void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// d [16, 8] += a [16, 16] times the transpose of b [8, 16], across one warp.
template <typename Element>
__device__ void WarpProduct(float (&d)[4], uint4 a, uint2 b) {
#define EXPERTD_MMA(TYPE)                                          \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])             \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (std::is_same_v<Element, __half>) {
    EXPERTD_MMA("f16");
  } else {
    EXPERTD_MMA("bf16");
  }
#undef EXPERTD_MMA
}

}  // namespace expertd::gpu
