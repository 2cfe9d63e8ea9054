// INT4 and INT8 weights. With INT4, a byte holds a code for each half of the panel, the first in
// its low nibble. A weight is code * scale + offset, which one multiply-add gives exactly.
#if defined(EXPERTD_CPU_FORMATS_INTEGER_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef EXPERTD_CPU_FORMATS_INTEGER_INL_H_
#undef EXPERTD_CPU_FORMATS_INTEGER_INL_H_
#else
#define EXPERTD_CPU_FORMATS_INTEGER_INL_H_
#endif

#include "kernels/cpu/formats/simd-inl.h"
#include "kernels/scale_and_zero.h"
#include "model/formats.h"

HWY_BEFORE_NAMESPACE();
namespace expertd::cpu::HWY_NAMESPACE {

// Without zero points the scales are BF16.
template <CodeType kCodes, bool kHasZeroPoints>
struct IntegerCodec {
  static constexpr bool kNibbles = kCodes == CodeType::kI4;
  static constexpr int kScaleBytes = kHasZeroPoints ? sizeof(ScaleAndZero) : SizeOf(DType::kBF16);

  struct Scales {
    Vector scale;
    Vector offset;
  };

  static void Pack(const std::byte* row, int inputs, int lane, std::byte* codes) {
    if constexpr (kNibbles) {
      CopyNibblesToColumn(row, inputs, lane, codes);
    } else {
      CopyToColumn<1>(row, inputs, lane, codes);
    }
  }

  static void PackScale(float scale, int zero_point, std::byte* out) {
    if constexpr (kHasZeroPoints) {
      const ScaleAndZero both(scale, zero_point);
      std::memcpy(out, &both, sizeof both);
    } else {
      ScalesIn<DType::kBF16>::PackScale(scale, zero_point, out);
    }
  }

  static Scales LoadScales(const void* scales, std::int64_t vector) {
    Vector scale;
    auto zero_code = hn::Set(Ints(), kNibbles ? kI4Offset : 0);
    if constexpr (kHasZeroPoints) {
      const auto words = hn::BitCast(Ints(), LoadFloats<float>(scales, vector));
      constexpr int kScaleBits = 32 - ScaleAndZero::kZeroBits;
      scale = hn::BitCast(Floats(), hn::And(words, hn::Set(Ints(), -1 << ScaleAndZero::kZeroBits)));
      zero_code = hn::Add(zero_code, hn::ShiftRight<kScaleBits>(hn::ShiftLeft<kScaleBits>(words)));
    } else {
      scale = ScalesIn<DType::kBF16>::Load(scales, vector);
    }
    return {scale, hn::Neg(hn::Mul(hn::ConvertTo(Floats(), zero_code), scale))};
  }

  static Vector Decode(const void* codes, std::int64_t input, int half, const Scales& scales) {
    hn::Vec<Ints> code;
    if constexpr (kNibbles) {
      const auto bytes = LoadInts<std::uint8_t>(codes, input);
      code = half == 0 ? hn::And(bytes, hn::Set(Ints(), 0xF)) : hn::ShiftRight<4>(bytes);
    } else {
      code = LoadInts<std::int8_t>(codes, 2 * input + half);
    }
    return hn::MulAdd(hn::ConvertTo(Floats(), code), scales.scale, scales.offset);
  }
};

}  // namespace expertd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
