// Programmatic dependent launch: the device's side of a LaunchChain.
#pragma once

namespace expertd::gpu {

// Lets the stream's next kernel start its prologue, once every CTA of this one has called it.
__device__ inline void ReleaseNextKernel() { asm volatile("griddepcontrol.launch_dependents;"); }

// Returns once the stream's previous kernel has finished and its writes are visible.
__device__ inline void AwaitPreviousKernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

}  // namespace expertd::gpu
