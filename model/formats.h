// How weights are stored, and the table of the formats in which backends hold them.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "model/layer_tensors.h"

namespace expertd {

// The type of one stored weight. Codes narrower than a byte are packed, the first in the low bits.
enum class CodeType : std::uint8_t { kF32, kBF16, kF16, kE4M3, kE2M1, kI8, kI4 };

// A kI4 code is its value plus this. A kI8 code is in two's complement.
inline constexpr int kI4Offset = 8;

struct CodeInfo {
  int bits = 0;
  DType storage = DType::kU8;  // The dtype of a tensor that holds such codes.
};

constexpr CodeInfo InfoOf(CodeType type) {
  // clang-format off
  switch (type) {
    case CodeType::kF32:  return {32, DType::kF32};
    case CodeType::kBF16: return {16, DType::kBF16};
    case CodeType::kF16:  return {16, DType::kF16};
    case CodeType::kE4M3: return {8, DType::kF8E4M3};
    case CodeType::kE2M1: return {4, DType::kU8};
    case CodeType::kI8:   return {8, DType::kI8};
    case CodeType::kI4:   return {4, DType::kU8};
  }
  // clang-format on
  return {};
}

// `dtype` must be F32, BF16, F16 or F8_E4M3. No other dtype says by itself what its codes mean.
CodeType CodeTypeOf(DType dtype);

// A stored matrix is row-major codes. A quantised weight is (code - zero point) * scale * tensor
// scale, with a zero point and a scale for each block.
struct Encoding {
  CodeType codes = CodeType::kBF16;
  MatrixShape block;               // The last blocks are cut short.
  DType scale_type = DType::kF32;  // One that holds the scales exactly. E8M0 for powers of two.
  bool has_zero_points = false;
  bool has_tensor_scale = false;
  bool fp8_activations = false;  // Whether the checkpoint asks for them.

  constexpr bool quantized() const { return !IsFloat(InfoOf(codes).storage); }
  constexpr std::int64_t BytesOf(MatrixShape shape) const {
    return shape.elements() * InfoOf(codes).bits / 8;
  }
};

// The number of blocks along each side.
constexpr MatrixShape GridOf(MatrixShape shape, MatrixShape block) {
  return {CeilDiv(shape.outputs, block.outputs), CeilDiv(shape.inputs, block.inputs)};
}

// A matrix is held in the first quantised format that can hold it. To add one, follow "Adding a
// format" in docs/kernels.md.
enum class Format : std::uint8_t {
  kBf16,
  kF16,
  kFp8Block,
  kFp8Channel,
  kMxfp4,
  kNvfp4,
  kFp8BlockA16,
  kFp8ChannelA16,
  kMxfp8,
  kInt8,
  kInt4Group128,
  kInt4Group64,
  kInt4Group32Symmetric,
  kInt4Group32,
};

// The activations in FP8, and the side of a block of FP8 weights, that share one scale.
inline constexpr int kFp8Group = 128;

// As a side of a block: the whole of the matrix's side.
inline constexpr int kWholeSide = 0;

// Larger scales in 8 bits are refused, which lets a backend fold a constant into them.
inline constexpr float kMaxByteScale = 0x1p64F;

struct FormatInfo {
  std::string_view name;  // As Describe reports it.
  Encoding weights;
  DType activations = DType::kBF16;  // What a GPU multiplies the weights with.
  int input_multiple = 1;            // A matrix's inputs must be a multiple of it.
};

// The table of formats. A scale that covers several of a format's blocks is repeated in each.
constexpr FormatInfo InfoOf(Format format) {
  const auto integers = [](std::string_view name, CodeType codes, int group) {
    return FormatInfo{.name = name,
                      .weights = {.codes = codes, .block = {1, group}, .has_zero_points = true},
                      .input_multiple = codes == CodeType::kI4 ? 8 : 1};
  };
  switch (format) {
    case Format::kBf16:
      return {.name = "BF16", .weights = {CodeType::kBF16}, .activations = DType::kBF16};
    case Format::kF16:
      return {.name = "F16", .weights = {CodeType::kF16}, .activations = DType::kF16};
    case Format::kFp8Block:
      return {.name = "FP8_BLOCK",
              .weights = {CodeType::kE4M3, {kFp8Group, kFp8Group}},
              .activations = DType::kF8E4M3};
    case Format::kFp8Channel:
      return {.name = "FP8_CHANNEL",
              .weights = {CodeType::kE4M3, {1, kWholeSide}},
              .activations = DType::kF8E4M3};
    case Format::kMxfp4:
      return {.name = "MXFP4",
              .weights = {CodeType::kE2M1, {1, 32}, DType::kF8E8M0},
              .input_multiple = 32};
    case Format::kNvfp4:
      return {.name = "NVFP4",
              .weights = {.codes = CodeType::kE2M1,
                          .block = {1, 16},
                          .scale_type = DType::kF8E4M3,
                          .has_tensor_scale = true},
              .input_multiple = 16};
    case Format::kFp8BlockA16:
      return {.name = "FP8_BLOCK_A16", .weights = {CodeType::kE4M3, {kFp8Group, kFp8Group}}};
    case Format::kFp8ChannelA16:
      return {.name = "FP8_CHANNEL_A16", .weights = {CodeType::kE4M3, {1, kWholeSide}}};
    case Format::kMxfp8:
      return {.name = "MXFP8", .weights = {CodeType::kE4M3, {1, 32}, DType::kF8E8M0}};
    case Format::kInt8:
      return integers("INT8", CodeType::kI8, 128);
    case Format::kInt4Group128:
      return integers("INT4_G128", CodeType::kI4, 128);
    case Format::kInt4Group64:
      return integers("INT4_G64", CodeType::kI4, 64);
    case Format::kInt4Group32Symmetric:
      return {.name = "INT4_G32_SYMMETRIC",
              .weights = {CodeType::kI4, {1, 32}, DType::kBF16},
              .input_multiple = 8};
    case Format::kInt4Group32:
      return integers("INT4_G32", CodeType::kI4, 32);
  }
  return {};
}

inline constexpr int kNumFormats = [] {
  int count = 0;
  while (!InfoOf(static_cast<Format>(count)).name.empty()) ++count;
  return count;
}();

// Every row of the table, in order.
inline constexpr std::array<Format, kNumFormats> kFormats = [] {
  std::array<Format, kNumFormats> formats = {};
  for (int i = 0; i < kNumFormats; ++i) formats[i] = static_cast<Format>(i);
  return formats;
}();

constexpr bool IsQuantized(Format format) { return InfoOf(format).weights.quantized(); }

constexpr bool HasFp8Activations(Format format) {
  return InfoOf(format).activations == DType::kF8E4M3;
}

// The format of the matrices that a layer does not hold quantised.
constexpr Format PlainFormatOf(const LayerSpec& spec) {
  return spec.compute_type == DType::kF16 ? Format::kF16 : Format::kBf16;
}

inline std::string FormatName(Format format) { return std::string(InfoOf(format).name); }

// How `format` holds a matrix of this shape.
Encoding EncodingFor(Format format, MatrixShape shape);

// Whether a quantised `format` can hold the stored codes and scales as they are.
bool Holds(Format format, const Encoding& stored, MatrixShape shape);

}  // namespace expertd
