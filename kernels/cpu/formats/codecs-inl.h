// The CPU's codec for each type of code. Formats that differ only in their blocks share one.
//
// A codec works on a panel (panels.h), whose outputs are two halves of one vector each. It has:
//   Pack        writes one output's row of codes into a lane of the zeroed panel;
//   LoadScales  gives a half's scales for a group of inputs, at vector 2 * group + half;
//   Decode      gives a half's weights for one input;
//   PackScale   writes a group's scale and zero point, in kScaleBytes;
//   IsNan       only if Decode would read a NaN code as a number.
//
// A NibbleCodec scales a group's sums and not its weights. In place of LoadScales and Decode it
// has:
//   LoadKey          gives what LoadStep needs for a half and a group, at vector 2 * group + half;
//   LoadStep         gives a half's unscaled weights for four inputs, as signed bytes;
//   LoadGroupScales  gives what a group's sums over those, widened, are to be multiplied by;
//   kSumFactor       is the power of two that turns the total of the groups into the product.
#if defined(EXPERTD_CPU_FORMATS_CODECS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef EXPERTD_CPU_FORMATS_CODECS_INL_H_
#undef EXPERTD_CPU_FORMATS_CODECS_INL_H_
#else
#define EXPERTD_CPU_FORMATS_CODECS_INL_H_
#endif

#include "kernels/cpu/formats/e2m1-inl.h"
#include "kernels/cpu/formats/e4m3-inl.h"
#include "kernels/cpu/formats/float-inl.h"
#include "kernels/cpu/formats/integer-inl.h"
#include "model/formats.h"

HWY_BEFORE_NAMESPACE();
namespace expertd::cpu::HWY_NAMESPACE {

// Calls `visit` with a value of the type of the codec for one of the formats' encodings.
template <typename Visitor>
void WithCodec(const Encoding& encoding, const Visitor& visit) {
  const bool exponents = encoding.scale_type == DType::kF8E8M0;
  switch (encoding.codes) {
    case CodeType::kF32:
      return visit(FloatCodec<float>());
    case CodeType::kBF16:
      return visit(FloatCodec<hwy::bfloat16_t>());
    case CodeType::kF16:
      return visit(FloatCodec<hwy::float16_t>());
    case CodeType::kE4M3:
      if (exponents) return visit(E4m3Codec<DType::kF8E8M0>());
      return visit(E4m3Codec<DType::kF32>());
    case CodeType::kE2M1:
      if (exponents) return visit(E2m1Codec<DType::kF8E8M0>());
      return visit(E2m1Codec<DType::kF8E4M3>());
    case CodeType::kI8:
      return visit(Int8Codec());
    case CodeType::kI4:
      if (encoding.has_zero_points) return visit(Int4Codec<ScalesAndZeros>());
      return visit(Int4Codec<ScalesIn<DType::kBF16>>());
  }
}

}  // namespace expertd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
