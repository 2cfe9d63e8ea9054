// E2M1 weights. Twice a code's value is an integer, which a byte shuffle looks up.
#if defined(EXPERTD_CPU_FORMATS_E2M1_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef EXPERTD_CPU_FORMATS_E2M1_INL_H_
#undef EXPERTD_CPU_FORMATS_E2M1_INL_H_
#else
#define EXPERTD_CPU_FORMATS_E2M1_INL_H_
#endif

#include "kernels/cpu/formats/nibbles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace expertd::cpu::HWY_NAMESPACE {

template <DType kScaleType>
struct E2m1Codec : NibbleCodec, ScalesIn<kScaleType> {
  static constexpr bool kE4m3Scales = kScaleType == DType::kF8E4M3;
  static constexpr float kSumFactor = (kE4m3Scales ? 0x1p8F : 1) / (2 * kWidenedUnit);

  static Vector LoadGroupScales(const void* scales, std::int64_t vector) {
    if constexpr (kE4m3Scales) {
      return LoadSmallE4m3(scales, vector);
    } else {
      return ScalesIn<kScaleType>::Load(scales, vector);
    }
  }

  static ByteVector LoadKey(const void* /*scales*/, std::int64_t /*vector*/) {
    alignas(16) static constexpr std::int8_t kDoubled[] = {0, 1,  2,  3,  4,  6,  8,  12,
                                                           0, -1, -2, -3, -4, -6, -8, -12};
    return hn::LoadDup128(Bytes(), kDoubled);
  }

  static ByteVector LoadStep(const void* codes, std::int64_t step, int half, ByteVector table) {
    return hn::TableLookupBytes(table, LoadNibbles(codes, step, half));
  }
};

}  // namespace expertd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
