// MXFP4 as it lies on the device, where a few shifts and masks make BF16 operands of it.
//
// A thread has a word of codes for each product of a step. The word becomes the four registers of
// the product's operand: register r holds the thread's row r % 2, at inputs 2q and 2q + 1 for lane
// 4g + q, or 8 inputs on if r > 1. A code placed in bits 15, 8, 7 and 6 of a BF16 is its value
// times 2^-126, subnormals included. One multiplication by the scale then gives the weight,
// exactly, over kMxfp4Divisor: the scale times 2^126 alone would overflow.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

namespace expertd::gpu {

inline constexpr float kMxfp4Divisor = 0x1p64F;

// The bits of `code` within one half of a word, for register `r`.
__device__ inline std::uint32_t PlaceMxfp4Code(std::uint32_t code, int r) {
  if (r < 3) return (code / 8 << 15 | code % 8 << 6) >> 3 * r;
  return code / 8 << 14 | code / 4 % 2 << 13 | code % 4 << 10;
}

// The exponent field of a BF16. Byte 2 * half + group of a word of scales holds it.
__device__ inline std::uint8_t PackMxfp4Scale(float scale) {
  return __float_as_uint(scale * (0x1p126F / kMxfp4Divisor)) >> 23;
}

// The two rows' scales for the first or the second 32 inputs of a step.
__device__ inline __nv_bfloat162 UnpackMxfp4Scales(std::uint32_t word, int group) {
  const std::uint32_t bits = (group == 0 ? word << 7 : word >> 1) & 0x7F807F80U;
  return reinterpret_cast<const __nv_bfloat162&>(bits);
}

__device__ inline uint4 DecodeMxfp4(std::uint32_t word, __nv_bfloat162 scales) {
  constexpr std::uint32_t kCode = 0x81C081C0U;
  const auto times = [](std::uint32_t bits, __nv_bfloat162 scale) {
    const __nv_bfloat162 product = __hmul2(reinterpret_cast<const __nv_bfloat162&>(bits), scale);
    return reinterpret_cast<const std::uint32_t&>(product);
  };
  const std::uint32_t last =
      (word << 1 & 0x80008000U) | (word >> 5 & 0x01000100U) | (word >> 4 & 0x00C000C0U);
  const __nv_bfloat162 first_row = __low2bfloat162(scales);
  const __nv_bfloat162 second_row = __high2bfloat162(scales);
  return {times(word & kCode, first_row), times(word << 3 & kCode, second_row),
          times(word << 6 & kCode, first_row), times(last, second_row)};
}

}  // namespace expertd::gpu
