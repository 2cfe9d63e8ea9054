// All that the rest of the CUDA code knows of a weight format.
#pragma once

#include <cstddef>

#include "kernels/cuda/common/launch_chain.h"
#include "kernels/cuda/gemm/gemm.h"
#include "kernels/cuda/routing/batch_params.h"

namespace expertd::gpu {

// A gate, up or other matrix as it is read: row-major, in its format's encoding.
struct UnpackedMatrix {
  MatrixShape shape;
  Encoding encoding;
  int factor = 0;  // 1 for the up matrix of a gated GEMM.
  const std::byte* codes = nullptr;
  const float* scales = nullptr;
  const float* bias = nullptr;
};

struct GpuFormat {
  Format format = Format::kBf16;
  FormatSizes sizes;
  TileShapes tile_shapes = {};
  // Packs into zeroed memory.
  void (*launch_pack)(const UnpackedMatrix&, const PackedShape&, std::byte* packed,
                      LaunchChain&) = nullptr;
  // GEMMs can share a list if their formats have the same function here.
  void (*launch_gemms)(const BatchParams&, const GemmList&, LaunchChain&) = nullptr;
};

// Each is in its format's file.
GpuFormat Bf16Format();
GpuFormat F16Format();
GpuFormat Fp8BlockFormat();
GpuFormat Fp8ChannelFormat();
GpuFormat Mxfp4Format();

inline GpuFormat GpuFormatOf(Format format) {
  switch (format) {
    case Format::kBf16:
      return Bf16Format();
    case Format::kF16:
      return F16Format();
    case Format::kFp8Block:
      return Fp8BlockFormat();
    case Format::kFp8Channel:
      return Fp8ChannelFormat();
    case Format::kMxfp4:
      return Mxfp4Format();
    case Format::kNvfp4:
    case Format::kFp8BlockA16:
    case Format::kFp8ChannelA16:
    case Format::kMxfp8:
    case Format::kInt8:
    case Format::kInt4Group128:
    case Format::kInt4Group64:
    case Format::kInt4Group32Symmetric:
    case Format::kInt4Group32:
      return Bf16Format();  // They have no kernels of their own, and are widened as they load.
  }
  return {};
}

}  // namespace expertd::gpu
