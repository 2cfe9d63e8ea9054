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

__device__ inline void PrefetchToL2(const void* data) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(data));
}

__device__ inline void PrefetchToL1(const void* data) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(data));
}

// Both must be multiples of 16.
__device__ inline void PrefetchBulkToL2(const void* first, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
}

// The bits of `ones` where `mask` is set, and else those of `zeros`. Written out, a constant mask
// would take two instructions.
__device__ inline std::uint32_t Select(std::uint32_t mask, std::uint32_t ones,
                                       std::uint32_t zeros) {
  std::uint32_t bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(bits) : "r"(mask), "r"(ones), "r"(zeros));
  return bits;
}

// Tells the compiler that the whole warp has this value, so that it can use uniform registers.
__device__ inline int Uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// True in one lane of a whole warp. The compiler then knows that the lane is alone, and needs no
// loop over lanes around a bulk copy.
__device__ inline bool ElectOne() {
  int elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xFFFFFFFF;\nselp.b32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected != 0;
}

// For what a running block is sure to bring about. The bound turns a bug into an error.
template <typename Condition>
__device__ void SpinUntil(const Condition& holds) {
#pragma unroll 1
  for (int polls = 0; !holds(); ++polls) {
    if (polls == 1 << 26) __trap();
  }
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

__device__ inline int ClusterRank() { return static_cast<int>(__clusterRelativeBlockRank()); }

// Where a shared address of this block lies in block `rank` of the cluster.
__device__ inline std::uint32_t AddressIn(int rank, std::uint32_t shared) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(shared) : "r"(rank));
  return shared;
}

// By every thread of the cluster.
__device__ inline void SyncCluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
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

  // Meets one thread of the cluster's other block, which calls this on its own such barrier. Only
  // shared memory is ordered: a full release would take a trip to L2.
  __device__ void MeetTwin(int parity) {
    asm volatile(
        "{\n.reg .pred done;\nfence.release.sync_restrict::shared::cta.cluster;\n"
        "mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%2];\nretry:\n"
        "mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry;\nfence.acquire.sync_restrict::shared::cluster.cluster;\n}" ::"r"(
            address()),
        "r"(parity), "r"(AddressIn(ClusterRank() ^ 1, address()))
        : "memory");
  }

  // Stores `value` in block `rank` of the cluster, where this barrier then counts its 4 bytes.
  __device__ void Send(int rank, int* place, int value) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                     AddressIn(rank, SharedAddress(place))),
                 "r"(value), "r"(AddressIn(rank, address()))
                 : "memory");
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

  // Wait, for a thread that would otherwise spin for long and take turns from the others.
  __device__ void WaitAsleep(int parity) {
    asm volatile(
        "{\n.reg .pred done;\nretry:\n"
        "mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done nanosleep.u32 256;\n@!done bra retry;\n}" ::"r"(address()),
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

// To the same place in each of kCluster blocks.
template <int kCluster>
__device__ void CopyBulk(void* shared, const void* global, int bytes, Barrier& landed,
                         std::uint64_t policy) {
#define EXPERTD_COPY(MULTICAST, MASK)                                                            \
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes" MULTICAST     \
               ".L2::cache_hint [%0], [%1], %2, [%3], " MASK "%4;" ::"r"(SharedAddress(shared)), \
               "l"(global), "r"(bytes), "r"(landed.address()), "l"(policy),                      \
               "h"(static_cast<std::uint16_t>((1 << kCluster) - 1))                              \
               : "memory")
  if constexpr (kCluster == 1) {
    EXPERTD_COPY("", "");
  } else {
    EXPERTD_COPY(".multicast::cluster", "%5, ");
  }
#undef EXPERTD_COPY
}

// A predicate and no branch, which would cost several instructions for each copy.
template <int kBytes>
__device__ void CopyAsyncIf(bool wanted, std::uint32_t shared, const void* global) {
#define EXPERTD_COPY(CACHE)                                                  \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %3, 0;\n@p cp.async." CACHE \
               ".shared.global [%0], [%1], %2;\n}" ::"r"(shared),            \
               "l"(global), "n"(kBytes), "r"(static_cast<int>(wanted))       \
               : "memory")
  if constexpr (kBytes == 16) {
    EXPERTD_COPY("cg");
  } else {
    EXPERTD_COPY("ca");
  }
#undef EXPERTD_COPY
}

template <typename Value>
__device__ void StoreIf(bool wanted, void* global, const Value& value) {
#define EXPERTD_STORE(FORM, ...)                                             \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.global." FORM \
               ";\n}" ::"r"(static_cast<int>(wanted)),                       \
               "l"(global), __VA_ARGS__                                      \
               : "memory")
  if constexpr (sizeof(Value) == 2) {
    EXPERTD_STORE("b16 [%1], %2", "h"(reinterpret_cast<const std::uint16_t&>(value)));
  } else if constexpr (sizeof(Value) == 4) {
    EXPERTD_STORE("b32 [%1], %2", "r"(reinterpret_cast<const std::uint32_t&>(value)));
  } else if constexpr (sizeof(Value) == 16) {
    const uint4 words = reinterpret_cast<const uint4&>(value);
    EXPERTD_STORE("v4.b32 [%1], {%2, %3, %4, %5}", "r"(words.x), "r"(words.y), "r"(words.z),
                  "r"(words.w));
  } else {
    const uint2 words = reinterpret_cast<const uint2&>(value);
    static_assert(sizeof(Value) == sizeof words);
    EXPERTD_STORE("v2.b32 [%1], {%2, %3}", "r"(words.x), "r"(words.y));
  }
#undef EXPERTD_STORE
}

__device__ inline void CommitAsyncCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns when at most kPending of this thread's committed groups of copies are unfinished.
template <int kPending>
__device__ void AwaitAsyncCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ inline void AddRelease(int* counter, int value) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

__device__ inline int LoadAcquire(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

__device__ inline uint4 LoadVolatile(const uint4* words) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(words)
               : "memory");
  return v;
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

// Four 8 by 16-byte matrices, in WarpProduct's order. Lane 8 * m + r gives row r of matrix m.
__device__ inline uint4 LoadMatrices(const void* row) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(SharedAddress(row))
               : "memory");
  return v;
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
