// How an F16 layer keeps FP32's range: a row is held as F16 values times a power of two.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <span>

namespace expertd {

// The least power of two that, as a divisor, brings a row's largest magnitude within F16's range.
// It is at most 1 for a row that F16 holds as it is, so such a row loses no bit.
struct RowScale {
  constexpr explicit RowScale(float largest) {
    constexpr int kFractionBits = 23;
    constexpr int kBias = 127;
    constexpr int kMaxF16Exponent = 15;
    // Carries into the exponent if the fraction is above that of 65504, F16's largest number.
    constexpr std::uint32_t kBitsThatF16Lacks = 0x1FFF;
    const auto exponent = static_cast<int>(
        (std::bit_cast<std::uint32_t>(largest) + kBitsThatF16Lacks) >> kFractionBits);
    const int biased = std::max(exponent - kMaxF16Exponent, 1);
    value = std::bit_cast<float>(biased << kFractionBits);
    inverse = std::bit_cast<float>((2 * kBias - biased) << kFractionBits);
  }

  // NaN is passed over, and stays NaN when it is scaled.
  static RowScale Of(std::span<const float> row) {
    float largest = 0;
    for (const float element : row) largest = std::max(largest, std::abs(element));
    return RowScale(largest);
  }

  float value = 1;
  float inverse = 1;
};

}  // namespace expertd
