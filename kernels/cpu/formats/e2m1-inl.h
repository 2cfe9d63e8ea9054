// E2M1 weights. A byte holds a code for each half of the panel, the first in its low nibble. A code
// shifted into an F16's bits is its value over 2^14.
#if defined(EXPERTD_CPU_FORMATS_E2M1_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef EXPERTD_CPU_FORMATS_E2M1_INL_H_
#undef EXPERTD_CPU_FORMATS_E2M1_INL_H_
#else
#define EXPERTD_CPU_FORMATS_E2M1_INL_H_
#endif

#include "kernels/cpu/formats/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace expertd::cpu::HWY_NAMESPACE {

template <DType kScaleType>
struct E2m1Codec : ScalesIn<kScaleType> {
  static void Pack(const std::byte* row, int inputs, int lane, std::byte* codes) {
    CopyNibblesToColumn(row, inputs, lane, codes);
  }

  static Vector LoadScales(const void* scales, std::int64_t vector) {
    return hn::Mul(ScalesIn<kScaleType>::Load(scales, vector), hn::Set(Floats(), 0x1p14F));
  }

  static Vector Decode(const void* codes, std::int64_t input, int half, Vector scales) {
    const auto bytes = LoadBytes(codes, input);
    const auto bits = half == 0 ? hn::ShiftRight<3>(hn::ShiftLeft<12>(bytes))  // Keeps the sign.
                                : hn::ShiftLeft<5>(bytes);
    return hn::Mul(FromF16Bits(bits, 0x8E00), scales);
  }
};

}  // namespace expertd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
