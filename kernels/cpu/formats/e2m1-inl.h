// E2M1 weights. A byte holds a code for each half of the panel, the first in its low nibble. A code
// shifted into an F16's bits is its value over 2^14.
#if defined(EXPERTD_CPU_FORMATS_E2M1_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef EXPERTD_CPU_FORMATS_E2M1_INL_H_
#undef EXPERTD_CPU_FORMATS_E2M1_INL_H_
#else
#define EXPERTD_CPU_FORMATS_E2M1_INL_H_
#endif

#include <algorithm>

#include "kernels/cpu/formats/simd-inl.h"
#include "model/formats.h"
#include "tensor/dtype.h"

HWY_BEFORE_NAMESPACE();
namespace expertd::cpu::HWY_NAMESPACE {

struct E2m1Codec {
  static constexpr DType kScaleType = DType::kBF16;
  static_assert(std::ranges::all_of(kFormats,
                                    [](Format format) {
                                      const Encoding weights = InfoOf(format).weights;
                                      return weights.codes != CodeType::kE2M1 ||
                                             SizeOf(weights.scale_type) == 1 ||
                                             weights.scale_type == kScaleType;
                                    }),
                "kScaleType must hold the scales exactly, as BF16 does any of 8 bits");

  static void Pack(const std::byte* row, int inputs, int lane, std::byte* codes) {
    const std::size_t lanes = hn::Lanes(Floats());
    const std::size_t half = lane / lanes;
    for (int i = 0; i < inputs; ++i) {
      codes[i * lanes + lane % lanes] |= static_cast<std::byte>(NibbleAt(row, i) << 4 * half);
    }
  }

  static Vector LoadScales(const void* scales, std::int64_t vector) {
    return hn::Mul(LoadFloats<hwy::bfloat16_t>(scales, vector), hn::Set(Floats(), 0x1p14F));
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
