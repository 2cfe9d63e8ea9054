// MXFP4 as it lies on the device, where a few shifts and masks make BF16 operands of it.
//
// A thread has a word of codes for each product of a step. The word becomes the four registers of
// the product's operand: register r holds the thread's row r % 2, at inputs 2q and 2q + 1 for lane
// 4g + q, or 8 inputs on if r > 1. A code placed in bits 15, 8, 7 and 6 of a BF16 is its value
// times 2^-126, subnormals included. One multiplication by the scale then gives the weight,
// exactly, over kMxfp4Divisor: the scale times 2^126 alone would overflow.
#pragma once

#include <cuda_bf16.h>

#include <array>
#include <cstdint>

namespace expertd::gpu {

inline constexpr float kMxfp4Divisor = 0x1p64F;

// No four shifts of a word bring all its bits to those places. These sums of shifts do, in eight
// instructions: the map is linear over bits and invertible, and packing applies its inverse.
constexpr std::array<std::uint32_t, 4> SpreadMxfp4(std::uint32_t word) {
  constexpr std::uint32_t kCodes = 0x81C081C0U;
  return {word & kCodes, (word ^ (word >> 4 | word << 28)) & kCodes,
          (word << 2 ^ word << 6) & kCodes, (word << 2 ^ (word >> 8 | word << 24)) & kCodes};
}

// Entry 8 * r + b is the word that sets only bit b of register r's two codes.
constexpr std::array<std::uint32_t, 32> Mxfp4Basis() {
  const auto sets = [](std::uint32_t word, int bit) {
    const int place = bit / 4 % 2 * 16 + (bit % 4 == 3 ? 15 : 6 + bit % 4);
    return (SpreadMxfp4(word)[bit / 8] >> place) % 2 == 1;
  };
  std::array<std::uint32_t, 32> words = {};
  for (int i = 0; i < 32; ++i) words[i] = 1U << i;
  for (int bit = 0; bit < 32; ++bit) {  // Gaussian elimination.
    for (int i = bit + 1; !sets(words[bit], bit); ++i) words[bit] ^= words[i];
    for (int i = 0; i < 32; ++i) {
      if (i != bit && sets(words[i], bit)) words[i] ^= words[bit];
    }
  }
  return words;
}

static_assert(SpreadMxfp4(Mxfp4Basis()[27]) == std::array{0U, 0U, 0U, 0x8000U});

// What a byte of two codes for register `r` contributes to a word, by exclusive or.
__device__ inline std::uint32_t PlaceMxfp4Codes(std::uint8_t two, int r) {
  constexpr std::array kBasis = Mxfp4Basis();
  std::uint32_t word = 0;
#pragma unroll
  for (int b = 0; b < 32; ++b) word ^= (std::uint32_t{two} << 8 * r >> b) % 2 * kBasis[b];
  return word;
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
  const auto times = [](std::uint32_t bits, __nv_bfloat162 scale) {
    const __nv_bfloat162 product = __hmul2(reinterpret_cast<const __nv_bfloat162&>(bits), scale);
    return reinterpret_cast<const std::uint32_t&>(product);
  };
  const auto codes = SpreadMxfp4(word);
  const __nv_bfloat162 first_row = __low2bfloat162(scales);
  const __nv_bfloat162 second_row = __high2bfloat162(scales);
  return {times(codes[0], first_row), times(codes[1], second_row), times(codes[2], first_row),
          times(codes[3], second_row)};
}

}  // namespace expertd::gpu
