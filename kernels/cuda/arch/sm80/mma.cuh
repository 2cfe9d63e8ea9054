// mma.sync: one warp's MMA on operands in registers. Ampere and later.
#pragma once

#include <cuda_fp16.h>

#include <type_traits>

#include "kernels/cuda/common/memory_access.cuh"

namespace expertd::gpu {

// ldmatrix: four matrices of 8 rows by 16 bytes, in WarpMma's order. Lane 8 * m + r gives the
// address of row r of matrix m.
__device__ inline uint4 LoadMatrices(const void* row) {
  uint4 v;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(SharedAddress(row))
               : "memory");
  return v;
}

// d [16, 8] += a [16, 16] times the transpose of b [8, 16], in F16 or BF16.
template <typename Element>
__device__ void WarpMma(float (&d)[4], uint4 a, uint2 b) {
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
