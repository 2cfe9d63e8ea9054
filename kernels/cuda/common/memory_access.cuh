// Loads, stores and prefetches that C++ cannot spell, on any architecture.
#pragma once

#include <cstdint>

namespace expertd::gpu {

__device__ inline std::uint32_t SharedAddress(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ inline void PrefetchToL2(const void* data) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(data));
}

__device__ inline void PrefetchToL1(const void* data) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(data));
}

// Four relaxed atomic loads in one instruction.
__device__ inline uint4 LoadRelaxed(const uint4* words) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(words)
               : "memory");
  return v;
}

// A predicated store. An `if` would become a branch, which costs several instructions a store.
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
  } else if constexpr (sizeof(Value) == 8) {
    const uint2 words = reinterpret_cast<const uint2&>(value);
    EXPERTD_STORE("v2.b32 [%1], {%2, %3}", "r"(words.x), "r"(words.y));
  } else {
    static_assert(sizeof(Value) == 16, "a store takes 2, 4, 8 or 16 bytes");
    const uint4 words = reinterpret_cast<const uint4&>(value);
    EXPERTD_STORE("v4.b32 [%1], {%2, %3, %4, %5}", "r"(words.x), "r"(words.y), "r"(words.z),
                  "r"(words.w));
  }
#undef EXPERTD_STORE
}

}  // namespace expertd::gpu
