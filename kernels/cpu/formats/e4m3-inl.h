// E4M3 weights.
#if defined(EXPERTD_CPU_FORMATS_E4M3_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef EXPERTD_CPU_FORMATS_E4M3_INL_H_
#undef EXPERTD_CPU_FORMATS_E4M3_INL_H_
#else
#define EXPERTD_CPU_FORMATS_E4M3_INL_H_
#endif

#include "expertd/tensor.h"
#include "kernels/cpu/formats/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace expertd::cpu::HWY_NAMESPACE {

template <DType kScaleType>
struct E4m3Codec : ScalesIn<kScaleType> {
  static bool IsNan(const std::byte* row, int input) {
    return (row[input] | std::byte{0x80}) == std::byte{0xFF};
  }

  static void Pack(const std::byte* row, int inputs, int lane, std::byte* codes) {
    CopyToColumn<1>(row, inputs, lane, codes);
  }

  static Vector LoadScales(const void* scales, std::int64_t vector) {
    return hn::Mul(ScalesIn<kScaleType>::Load(scales, vector), hn::Set(Floats(), 0x1p8F));
  }

  static Vector Decode(const void* codes, std::int64_t input, int half, Vector scales) {
    return hn::Mul(LoadSmallE4m3(codes, 2 * input + half), scales);
  }
};

}  // namespace expertd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
