// The SIMD types and loads that the codecs share. Highway includes each header of this folder once
// for each SIMD target, which is why their guards toggle.
#if defined(EXPERTD_CPU_FORMATS_SIMD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef EXPERTD_CPU_FORMATS_SIMD_INL_H_
#undef EXPERTD_CPU_FORMATS_SIMD_INL_H_
#else
#define EXPERTD_CPU_FORMATS_SIMD_INL_H_
#endif

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace expertd::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
using Shorts = hn::Rebind<std::int16_t, Floats>;

// Vector number `vector` of an array of Element, as floats.
template <typename Element>
HWY_INLINE Vector LoadFloats(const void* data, std::int64_t vector) {
  const Element* first = static_cast<const Element*>(data) + vector * hn::Lanes(Floats());
  if constexpr (hwy::IsSame<Element, float>()) {
    return hn::LoadU(Floats(), first);
  } else {
    return hn::PromoteTo(Floats(), hn::LoadU(hn::Rebind<Element, Floats>(), first));
  }
}

// The same for bytes, sign-extended to 16 bits.
HWY_INLINE hn::Vec<Shorts> LoadBytes(const void* data, std::int64_t vector) {
  const auto* first = static_cast<const std::int8_t*>(data) + vector * hn::Lanes(Floats());
  return hn::PromoteTo(Shorts(), hn::LoadU(hn::Rebind<std::int8_t, Floats>(), first));
}

// Codes become floats by way of F16, whose conversion handles subnormals at full speed.
HWY_INLINE Vector FromF16Bits(hn::Vec<Shorts> bits, std::uint16_t mask) {
  const auto kept = hn::And(bits, hn::Set(Shorts(), static_cast<std::int16_t>(mask)));
  return hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), kept));
}

// Copies one output's codes, of kBytes each, into column `lane` of a panel.
template <std::size_t kBytes>
void CopyToColumn(const std::byte* row, int inputs, int lane, std::byte* codes) {
  const std::size_t width = 2 * hn::Lanes(Floats());
  for (int i = 0; i < inputs; ++i) {
    std::memcpy(codes + (i * width + lane) * kBytes, row + i * kBytes, kBytes);
  }
}

}  // namespace expertd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
