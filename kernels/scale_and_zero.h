// A group's scale and zero point in one word.
#pragma once

#include <bit>
#include <cstdint>

namespace expertd {

// An F32 whose low byte is the zero point, in two's complement. That leaves the scale 16
// significant bits, so one in F16 or BF16 loses nothing.
struct ScaleAndZero {
  static constexpr int kZeroBits = 8;

  constexpr ScaleAndZero(float scale, int zero_point)
      : bits((std::bit_cast<std::uint32_t>(scale) >> kZeroBits << kZeroBits) |
             static_cast<std::uint8_t>(zero_point)) {}

  std::uint32_t bits;
};

}  // namespace expertd
