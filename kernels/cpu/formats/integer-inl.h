// INT4 and INT8 weights.
#if defined(EXPERTD_CPU_FORMATS_INTEGER_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef EXPERTD_CPU_FORMATS_INTEGER_INL_H_
#undef EXPERTD_CPU_FORMATS_INTEGER_INL_H_
#else
#define EXPERTD_CPU_FORMATS_INTEGER_INL_H_
#endif

#include <concepts>

#include "kernels/cpu/formats/nibbles-inl.h"
#include "kernels/scale_and_zero.h"
#include "model/formats.h"

HWY_BEFORE_NAMESPACE();
namespace expertd::cpu::HWY_NAMESPACE {

// The base of a codec whose panels hold a ScaleAndZero for each group.
struct ScalesAndZeros {
  static constexpr int kScaleBytes = sizeof(ScaleAndZero);
  static_assert(ScaleAndZero::kZeroBits == 8, "the zero point is a word's first byte");

  static void PackScale(float scale, int zero_point, std::byte* out) {
    const ScaleAndZero both(scale, zero_point);
    std::memcpy(out, &both, sizeof both);
  }

  static hn::Vec<Ints> LoadWords(const void* scales, std::int64_t vector) {
    return hn::BitCast(Ints(), LoadFloats<float>(scales, vector));
  }

  static Vector Load(const void* scales, std::int64_t vector) {
    return hn::BitCast(Floats(), hn::And(LoadWords(scales, vector), hn::Set(Ints(), ~0xFF)));
  }
};

// A weight is code * scale + offset, which one multiply-add gives exactly.
struct Int8Codec : ScalesAndZeros {
  struct Scales {
    Vector scale;
    Vector offset;
  };

  static void Pack(const std::byte* row, int inputs, int lane, std::byte* codes) {
    CopyToColumn<1>(row, inputs, lane, codes);
  }

  static Scales LoadScales(const void* scales, std::int64_t vector) {
    const Vector scale = Load(scales, vector);
    const auto zero_point = hn::ShiftRight<24>(hn::ShiftLeft<24>(LoadWords(scales, vector)));
    return {scale, hn::Neg(hn::Mul(hn::ConvertTo(Floats(), zero_point), scale))};
  }

  static Vector Decode(const void* codes, std::int64_t input, int half, const Scales& scales) {
    const auto code = LoadInts<std::int8_t>(codes, 2 * input + half);
    return hn::MulAdd(hn::ConvertTo(Floats(), code), scales.scale, scales.offset);
  }
};

// `Scales` is ScalesAndZeros, or a ScalesIn where there are no zero points.
template <typename Scales>
struct Int4Codec : NibbleCodec, Scales {
  static constexpr float kSumFactor = 1 / kWidenedUnit;

  static Vector LoadGroupScales(const void* scales, std::int64_t vector) {
    return Scales::Load(scales, vector);
  }

  // The code that means zero, in every byte of an output's lane.
  static ByteVector LoadKey(const void* scales, std::int64_t vector) {
    const ByteVector offset = hn::Set(Bytes(), kI4Offset);
    if constexpr (std::same_as<Scales, ScalesAndZeros>) {
      const ByteVector words = hn::BitCast(Bytes(), Scales::LoadWords(scales, vector));
      return hn::Add(offset, SpreadByte(words, 0, 0xFFFFFFFF));
    }
    return offset;
  }

  static ByteVector LoadStep(const void* codes, std::int64_t step, int half, ByteVector zeros) {
    return hn::Sub(LoadNibbles(codes, step, half), zeros);
  }
};

}  // namespace expertd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
