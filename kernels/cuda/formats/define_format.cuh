// Makes a GpuFormat, with its kernels, from a format's packer and main loop.
#pragma once

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/packet.cuh"
#include "kernels/cuda/formats/gpu_format.h"
#include "kernels/cuda/gemm/kernel.cuh"

namespace expertd::gpu {

// A packet of one output's weights, and its place in the packed matrix.
struct PackSite {
  // The stored scale of these weights.
  __device__ float scale() const {
    const MatrixShape block = matrix.encoding.block;
    return matrix.scales[output / block.outputs * GridOf(matrix.shape, block).inputs +
                         column / block.inputs];
  }

  // Which half of its row pair the row is.
  __device__ int half() const { return row / (kWarpRows / 2) % 2; }

  // For a format whose subtiles are swizzled rows of Code.
  template <typename Code>
  __device__ void CopySwizzled() const {
    const int byte = input * sizeof(Code);
    std::byte* target = subtile + SwizzledOffset(row, byte / kChunkBytes) + byte % kChunkBytes;
    *reinterpret_cast<Packet<Code, kPacketSize>*>(target) =
        LoadPacket(reinterpret_cast<const Code*>(codes), matrix.shape.inputs - column);
  }

  const UnpackedMatrix& matrix;
  int output;
  int column;  // The packet's first input.
  const std::byte* codes;
  std::byte* subtile;
  int row;    // Within the subtile.
  int input;  // Within the k-tile.
  // Null unless this is the first packet of the tile's first row pair.
  TileScales* tile_scales;
};

inline constexpr int kPackThreads = 128;

// A `Packer` has:
//   kFormat          its row of the table;
//   Pack(site)       writes the site's weights, and any scales that lie with them;
//   RowScale(site)   only if finished sums need a factor: that of the site's output.
template <typename Packer>
concept HasRowScales = requires { &Packer::RowScale; };

template <typename Weights>
inline constexpr int kKTileInputs = kKTileBytes / sizeof(typename Weights::Input);

// blockIdx.x is the output, and a thread has one packet of its row.
template <typename Packer, typename Weights>
__global__ void PackKernel(const __grid_constant__ UnpackedMatrix matrix, PackedShape shape,
                           std::byte* packed) {
  constexpr int kCodeBits = InfoOf(InfoOf(Packer::kFormat).weights.codes).bits;
  const int output = blockIdx.x;
  const int column = (blockIdx.y * kPackThreads + threadIdx.x) * kPacketSize;
  if (column >= matrix.shape.inputs) return;
  const int packed_row = PackedRowOfOutput(shape.gated, matrix.factor, output);
  const int panel_row = packed_row % kPanelRows;
  const std::int64_t tile =
      packed_row / kPanelRows * shape.k_tiles + column / kKTileInputs<Weights>;
  const std::int64_t subtile = tile * kSubtilesPerPanel + panel_row / kSubtileRows;
  const int input = column % kKTileInputs<Weights>;
  const bool first = input == 0 && (panel_row == PackedRow(0, 0) || panel_row == PackedRow(0, 1));
  auto* tile_scales = reinterpret_cast<TileScales*>(packed + shape.scales_offset) + tile;
  const PackSite site = {
      .matrix = matrix,
      .output = output,
      .column = column,
      .codes = matrix.codes + (std::int64_t{output} * matrix.shape.inputs + column) * kCodeBits / 8,
      .subtile = packed + shape.tiles_offset + subtile * Weights::kSubtileBytes,
      .row = packed_row % kSubtileRows,
      .input = input,
      .tile_scales = first ? tile_scales : nullptr};
  Packer::Pack(site);

  if (column > 0 || !shape.has_affine) return;
  Affine affine = {.scale = 1, .bias = matrix.bias == nullptr ? 0 : matrix.bias[output]};
  if constexpr (HasRowScales<Packer>) affine.scale = Packer::RowScale(site);
  reinterpret_cast<Affine*>(packed)[packed_row] = affine;
}

template <typename Packer, typename Weights>
void LaunchPack(const UnpackedMatrix& matrix, const PackedShape& shape, std::byte* packed,
                LaunchChain& chain) {
  const dim3 grid(matrix.shape.outputs, CeilDiv(matrix.shape.inputs, kPackThreads * kPacketSize));
  Launch(PackKernel<Packer, Weights>, {grid, kPackThreads}, chain, matrix, shape, packed);
}

// `Weights` is as gemm/kernel.cuh says.
template <typename Packer, typename Weights>
GpuFormat DefineFormat() {
  static_assert(InfoOf(Packer::kFormat).activations == DTypeOf<typename Weights::Input>(),
                "the main loop must take the activations that the table of formats names");
  static_assert(!kHasFp8Input<Weights> ||
                    StoresFp8(Weights::kTiles.narrow) == StoresFp8(Weights::kTiles.wide),
                "an unrouted GEMM chooses between these itself, after its input has been prepared");
  constexpr int kTileBytes = kSubtilesPerPanel * Weights::kSubtileBytes;
  static_assert(kTileBytes % 16 == 0, "TMA copies multiples of 16 bytes");
  return {.format = Packer::kFormat,
          .sizes = {.k_tile_inputs = kKTileInputs<Weights>,
                    .tile_bytes = kTileBytes,
                    .min_tile_bytes = kTileBytes,
                    .has_row_scales = HasRowScales<Packer>,
                    .has_tile_scales = kHasFp8Input<Weights>},
          .tile_shapes = Weights::kTiles,
          .launch_pack = LaunchPack<Packer, Weights>,
          .launch_gemms = LaunchGemms<Weights>};
}

}  // namespace expertd::gpu
