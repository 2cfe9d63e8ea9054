#include "tensor/dtype.h"

#include <cmath>
#include <limits>

#include "tests/support/matchers.h"

namespace expertd {
namespace {

float Widen(DType dtype, std::uint16_t bits) {
  float value = 0;
  Convert(dtype, &bits, DType::kF32, &value, 1);
  return value;
}

std::uint16_t Narrow(DType dtype, float value) {
  std::uint16_t bits = 0;
  Convert(DType::kF32, &value, dtype, &bits, 1);
  return bits;
}

TEST(Convert, KnowsTheLandmarksOfHalfPrecision) {
  EXPECT_EQ(Widen(DType::kF16, 0x3C00), 1.0F);
  EXPECT_EQ(Widen(DType::kF16, 0xFBFF), -65504.0F);
  EXPECT_EQ(Widen(DType::kF16, 0x0001), 0x1p-24F);
  EXPECT_EQ(Widen(DType::kF16, 0x7C00), std::numeric_limits<float>::infinity());
  EXPECT_EQ(Narrow(DType::kF16, 65519.0F), 0x7BFF);
  EXPECT_EQ(Narrow(DType::kF16, 65520.0F), 0x7C00);
  EXPECT_EQ(Narrow(DType::kF16, -1e30F), 0xFC00);
  EXPECT_EQ(Widen(DType::kBF16, 0xC040), -3.0F);
}

TEST(Convert, RoundsEveryMidpointToEvenAndItsNeighboursToNearest) {
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    for (std::uint16_t bits = 0; std::isfinite(Widen(dtype, bits + 1)); ++bits) {
      const float low = Widen(dtype, bits);
      const float high = Widen(dtype, bits + 1);
      const float middle = low + (high - low) / 2;
      ASSERT_EQ(Narrow(dtype, -low), bits | 0x8000);
      ASSERT_EQ(Narrow(dtype, std::nextafter(middle, low)), bits);
      ASSERT_EQ(Narrow(dtype, middle), bits + bits % 2);
      ASSERT_EQ(Narrow(dtype, std::nextafter(middle, high)), bits + 1);
    }
  }
}

TEST(Convert, KeepsNan) {
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    for (const std::uint32_t bits : {0x7F800001U, 0xFFFFFFFFU}) {
      EXPECT_TRUE(std::isnan(Widen(dtype, Narrow(dtype, std::bit_cast<float>(bits)))));
    }
  }
}

TEST(CheckByteCount, RefusesWrongAndImpossibleSizes) {
  EXPECT_THAT(CheckByteCount(DType::kF32, Shape{2, 3}, 24), IsOk());
  EXPECT_THAT(CheckByteCount(DType::kF16, Shape{2, 3}, 24),
              IsInvalid("expected 12 bytes for F16 [2, 3], got 24"));
  EXPECT_THAT(CheckByteCount(DType::kF32, Shape{-2, -3}, 24), IsInvalid("impossible"));
  EXPECT_THAT(CheckByteCount(DType::kF32, Shape{1LL << 31, 1LL << 31}, 0), IsInvalid("impossible"));
}

}  // namespace
}  // namespace expertd
