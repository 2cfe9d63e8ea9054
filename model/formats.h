// How weights are stored, and the formats in which backends hold them.
#pragma once

#include <cstdint>
#include <string>

#include "model/layer_tensors.h"

namespace expertd {

// A stored matrix is row-major codes. Quantised codes are multiplied by a scale, one to a block.
struct Encoding {
  DType dtype = DType::kBF16;  // BF16, F16, F32, F8_E4M3, or U8 for two E2M1 codes a byte.
  MatrixShape block;           // The last blocks are cut short.

  bool quantized() const { return !IsFloat(dtype); }
  std::int64_t BytesOf(MatrixShape shape) const {
    return dtype == DType::kU8 ? shape.elements() / 2 : shape.elements() * SizeOf(dtype);
  }
};

// The number of blocks along each side.
constexpr MatrixShape GridOf(MatrixShape shape, MatrixShape block) {
  return {CeilDiv(shape.outputs, block.outputs), CeilDiv(shape.inputs, block.inputs)};
}

enum class Format : std::uint8_t {
  kPlain,       // The layer's compute type.
  kFp8Block,    // E4M3 with a scale for 128 by 128, which covers a scale for the whole matrix too.
  kFp8Channel,  // E4M3 with a scale for each output.
  kMxfp4,       // E2M1 with a power of two for each 32 inputs.
};

inline constexpr int kFp8Group = 128;
inline constexpr int kMxfp4Group = 32;

// Larger ones are refused, which lets a backend fold a constant into them.
inline constexpr float kMaxMxfp4Scale = 0x1p64F;

constexpr bool IsFp8(Format format) {
  return format == Format::kFp8Block || format == Format::kFp8Channel;
}

// How `format` holds a matrix of this shape.
Encoding EncodingFor(Format format, DType compute_type, MatrixShape shape);

// Whether a quantised `format` can hold the stored codes and scales as they are.
bool Holds(Format format, const Encoding& stored, MatrixShape shape);

// "BF16", "F16", "FP8_BLOCK", "FP8_CHANNEL" or "MXFP4".
std::string FormatName(Format format, DType compute_type);

}  // namespace expertd
