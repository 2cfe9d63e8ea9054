// How weights are stored, and the table of the formats in which backends hold them.
#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

#include "model/layer_tensors.h"

namespace expertd {

// The type of one stored weight. Codes narrower than a byte are packed, the first in the low bits.
enum class CodeType : std::uint8_t { kF32, kBF16, kF16, kE4M3, kE2M1 };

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
  }
  // clang-format on
  return {};
}

// `dtype` must be F32, BF16, F16 or F8_E4M3. No other dtype says by itself what its codes mean.
CodeType CodeTypeOf(DType dtype);

// A stored matrix is row-major codes. Quantised codes are multiplied by a scale, one to a block.
struct Encoding {
  CodeType codes = CodeType::kBF16;
  MatrixShape block;               // The last blocks are cut short.
  DType scale_type = DType::kF32;  // One that holds the scales exactly. E8M0 for powers of two.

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
enum class Format : std::uint8_t { kBf16, kF16, kFp8Block, kFp8Channel, kMxfp4 };

// The activations in FP8, and the side of a block of FP8 weights, that share one scale.
inline constexpr int kFp8Group = 128;

// As a side of a block: the whole of the matrix's side.
inline constexpr int kWholeSide = 0;

struct FormatInfo {
  std::string_view name;  // As Describe reports it.
  Encoding weights;
  DType activations = DType::kBF16;  // What a GPU multiplies the weights with.
  int input_multiple = 1;            // A matrix's inputs must be a multiple of it.
  // Larger scales are refused, which lets a backend fold a constant into them.
  float max_scale = std::numeric_limits<float>::infinity();
};

// The table of formats.
constexpr FormatInfo InfoOf(Format format) {
  switch (format) {
    case Format::kBf16:
      return {.name = "BF16", .weights = {CodeType::kBF16}, .activations = DType::kBF16};
    case Format::kF16:
      return {.name = "F16", .weights = {CodeType::kF16}, .activations = DType::kF16};
    case Format::kFp8Block:  // It also holds a matrix that has a single scale.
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
              .activations = DType::kBF16,
              .input_multiple = 32,
              .max_scale = 0x1p64F};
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
