// For kernels whose warps are specialised.
#pragma once

namespace expertd::gpu {

// True in one lane of a whole warp. The compiler then knows that the lane is alone, and needs no
// loop over lanes around a TMA instruction.
__device__ inline bool ElectOne() {
  int elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xFFFFFFFF;\nselp.b32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected != 0;
}

// These move registers between warpgroups. Every thread of a warpgroup must call one together.
template <int kRegisters>
__device__ void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace expertd::gpu
