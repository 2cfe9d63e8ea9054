// Repacks weights at load, into the layout of layout.h.
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/stages.h"

namespace expertd::gpu {
namespace {

constexpr int kThreads = 128;

// One thread a run; blockIdx.x is the row.
__global__ void PackKernel(LayerSpec spec, Geometry geometry, Role role, int inputs,
                           const void* matrix, std::byte* packed) {
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kRun;
  if (column >= inputs) return;
  const DType dtype = role == Role::kRouter ? DType::kF32 : spec.compute_type;
  FloatRun run =
      LoadRun(matrix, dtype, std::int64_t{blockIdx.x} * inputs + column, inputs - column);

  if (role == Role::kRouter) {
    for (int term = geometry.router_terms - 1; term >= 0; --term) {
      const int index = (term * geometry.router_rows + blockIdx.x) * geometry.x_stride + column;
      StoreRun(run, packed, spec.compute_type, index, kRun);
      const FloatRun held = LoadRun(packed, spec.compute_type, index, kRun);
#pragma unroll
      for (int i = 0; i < kRun; ++i) run.at[i] -= held.at[i];
    }
    return;
  }

  const bool down = role == Role::kDown;
  const int row = PackedRow(role, blockIdx.x);
  const std::int64_t block =
      row / kBlockRows * (down ? geometry.down : geometry.up).steps + column / kStep;
  std::byte* chunk = packed + (down ? geometry.up.bytes() : 0) + block * kBlockBytes +
                     SwizzledOffset(row % kBlockRows, column % kStep / kRun);
  StoreRun(run, chunk, dtype, 0, kRun);
}

}  // namespace

cudaError_t LaunchPack(const LayerSpec& spec, Role role, const void* matrix, std::byte* packed,
                       cudaStream_t stream) {
  const MatrixShape shape = ShapeOf(spec, role);
  const dim3 grid(shape.outputs, CeilDiv(shape.inputs, kThreads * kRun));
  return Launch(PackKernel, {.grid = grid, .threads = kThreads}, stream, spec, Geometry(spec), role,
                shape.inputs, matrix, packed);
}

}  // namespace expertd::gpu
