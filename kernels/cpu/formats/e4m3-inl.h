// E4M3 weights. A code shifted into an F16's bits is its value over 2^8.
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

struct E4m3Codec {
  static constexpr DType kScaleType = DType::kF32;

  static bool IsNan(const std::byte* row, int input) {
    return (row[input] | std::byte{0x80}) == std::byte{0xFF};
  }

  static void Pack(const std::byte* row, int inputs, int lane, std::byte* codes) {
    CopyToColumn<1>(row, inputs, lane, codes);
  }

  static Vector LoadScales(const void* scales, std::int64_t vector) {
    return hn::Mul(LoadFloats<float>(scales, vector), hn::Set(Floats(), 0x1p8F));
  }

  static Vector Decode(const void* codes, std::int64_t input, int half, Vector scales) {
    const auto bits = hn::ShiftLeft<7>(LoadBytes(codes, 2 * input + half));
    return hn::Mul(FromF16Bits(bits, 0xBF80), scales);
  }
};

}  // namespace expertd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
