// Weights in F32, BF16 or F16, which have no scales.
#if defined(EXPERTD_CPU_FORMATS_FLOAT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef EXPERTD_CPU_FORMATS_FLOAT_INL_H_
#undef EXPERTD_CPU_FORMATS_FLOAT_INL_H_
#else
#define EXPERTD_CPU_FORMATS_FLOAT_INL_H_
#endif

#include "kernels/cpu/formats/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace expertd::cpu::HWY_NAMESPACE {

template <typename Element>
struct FloatCodec : ScalesIn<DType::kF32> {
  static void Pack(const std::byte* row, int inputs, int lane, std::byte* codes) {
    CopyToColumn<sizeof(Element)>(row, inputs, lane, codes);
  }

  static Vector LoadScales(const void* /*scales*/, std::int64_t /*vector*/) {
    return hn::Zero(Floats());
  }

  static Vector Decode(const void* codes, std::int64_t input, int half, Vector /*scales*/) {
    return LoadFloats<Element>(codes, 2 * input + half);
  }
};

}  // namespace expertd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
