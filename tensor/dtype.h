// Names, sizes and conversions of tensor elements.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "expertd/tensor.h"

namespace expertd {

// The inverse of NameOf.
std::optional<DType> DTypeNamed(std::string_view name);

// NameOf, as a piece for absl::StrCat.
inline std::string DTypeText(DType dtype) { return std::string(NameOf(dtype)); }

// "[3, 2048]".
std::string ShapeText(std::span<const std::int64_t> shape);

// Fails unless a tensor of this type and shape takes exactly `bytes` bytes. Never overflows.
absl::Status CheckByteCount(DType dtype, std::span<const std::int64_t> shape, std::int64_t bytes);

constexpr float Bf16ToFloat(std::uint16_t bits) {
  return std::bit_cast<float>(std::uint32_t{bits} << 16);
}

// Rounds to nearest, ties to even. NaN stays NaN.
constexpr std::uint16_t FloatToBf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return 0x7FFF;
  return static_cast<std::uint16_t>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
}

// Element `index` of 4-bit codes that lie two to a byte, the low nibble first.
constexpr unsigned NibbleAt(const std::byte* bytes, std::int64_t index) {
  return (std::to_integer<unsigned>(bytes[index / 2]) >> (index % 2 * 4)) & 0xFU;
}

inline constexpr std::array<float, 16> kE2m1Values = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                                      -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

// Converts `count` floating-point elements, rounding to nearest even. Any alignment will do.
void Convert(DType from, const void* source, DType to, void* destination, std::int64_t count);

// Replaces each value by the nearest that `dtype` can hold.
void RoundTo(DType dtype, std::span<float> values);

}  // namespace expertd
