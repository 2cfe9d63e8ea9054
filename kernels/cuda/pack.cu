// Repacks weights at load, into the layout of layout.h. blockIdx.x is the row, and a thread has one
// run of it.
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/mxfp4_codes.cuh"
#include "kernels/cuda/stages.h"

namespace expertd::gpu {
namespace {

constexpr int kThreads = 128;

LaunchShape ShapeFor(MatrixShape matrix) {
  return {dim3(matrix.outputs, CeilDiv(matrix.inputs, kThreads * kRun)), kThreads};
}

__device__ int OwnColumn() { return (blockIdx.y * kThreads + threadIdx.x) * kRun; }

__global__ void PackRouterKernel(RouterShape shape, DType dtype, int inputs, const float* router,
                                 std::byte* packed) {
  const int column = OwnColumn();
  if (column >= inputs) return;
  FloatRun run = LoadPacket(router + blockIdx.x * inputs + column, inputs - column);
  for (int term = shape.terms - 1; term >= 0; --term) {
    const int index = shape.OffsetOf(term, blockIdx.x, 2 * column) / 2;
    StoreRun(run, packed, dtype, index, kRun);
    const FloatRun held = LoadRun(packed, dtype, index, kRun);
#pragma unroll
    for (int i = 0; i < kRun; ++i) run.at[i] -= held.at[i];
  }
}

// `row` and `term` are within the block.
template <typename Code>
__device__ void PackSwizzled(const std::byte* codes, int count, int row, int term,
                             std::byte* block) {
  const int byte = term * sizeof(Code);
  *reinterpret_cast<Packet<Code, kRun>*>(block + SwizzledOffset(row, byte / 16) + byte % 16) =
      LoadPacket(reinterpret_cast<const Code*>(codes), count);
}

// Rows that are 8 apart share their words.
__device__ void PackMxfp4(const std::byte* codes, float scale, int row, int term,
                          std::byte* block) {
  const std::uint32_t eight = *reinterpret_cast<const std::uint32_t*>(codes);
  const int half = row / 8 % 2;
  const int four_threads = row / 16 * 8 + row % 8;
  const int r = half + term / 8 % 2 * 2;
  for (int q = 0; q < 4; ++q) {
    atomicXor(reinterpret_cast<std::uint32_t*>(block) + (4 * four_threads + q) * 4 + term / 16,
              PlaceMxfp4Codes(eight >> 8 * q, r));
  }
  if (term % kMxfp4Group != 0) return;
  block[kMxfp4CodeBytes + 4 * four_threads + 2 * half + term / kMxfp4Group] =
      std::byte{PackMxfp4Scale(scale)};
}

__global__ void PackKernel(UnpackedMatrix matrix, PackedShape shape, std::byte* packed) {
  const int output = blockIdx.x;
  const int column = OwnColumn();
  const int count = matrix.shape.inputs - column;
  if (count <= 0) return;
  const auto scale = [&] {
    const MatrixShape block = matrix.encoding.block;
    return matrix.scales[output / block.outputs * GridOf(matrix.shape, block).inputs +
                         column / block.inputs];
  };
  const Format format = shape.format;
  const int packed_row = PackedRow(shape.gated, matrix.factor, output);
  const int row = packed_row % kBlockRows;
  const int term = column % StepTerms(format);
  const std::int64_t pair = packed_row / kPairRows * shape.steps + column / StepTerms(format);
  std::byte* block =
      packed + shape.pairs_offset + (2 * pair + packed_row / kBlockRows % 2) * BlockBytes(format);
  const std::int64_t element = std::int64_t{output} * matrix.shape.inputs + column;

  if (format == Format::kBf16 || format == Format::kF16) {
    PackSwizzled<std::uint16_t>(matrix.codes + 2 * element, count, row, term, block);
  } else if (format == Format::kMxfp4) {
    PackMxfp4(matrix.codes + element / 2, term % kMxfp4Group == 0 ? scale() : 0, row, term, block);
  } else {
    PackSwizzled<std::uint8_t>(matrix.codes + element, count, row, term, block);
    if (term == 0 && packed_row % kPairRows == row / 8 % 2 * 8) {
      reinterpret_cast<StepScales*>(packed + shape.scales_offset)[pair].of_half[row / 8] =
          format == Format::kFp8Block ? scale() : 1;
    }
  }
  if (column > 0 || !shape.has_affine) return;
  reinterpret_cast<Affine*>(packed)[packed_row] = {
      .scale = format == Format::kFp8Channel ? scale()
               : format == Format::kMxfp4    ? kMxfp4Divisor
                                             : 1,
      .bias = matrix.bias == nullptr ? 0 : matrix.bias[output]};
}

}  // namespace

void LaunchPack(const UnpackedMatrix& matrix, const PackedShape& shape, std::byte* packed,
                Chain& chain) {
  Launch(PackKernel, ShapeFor(matrix.shape), chain, matrix, shape, packed);
}

void LaunchPackRouter(const LayerSpec& spec, const float* router, std::byte* packed, Chain& chain) {
  Launch(PackRouterKernel, ShapeFor(ShapeOf(spec, Role::kRouter)), chain, RouterShape(spec),
         spec.compute_type, spec.hidden_size, router, packed);
}

}  // namespace expertd::gpu
