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
#include "tensor/dtype.h"

HWY_BEFORE_NAMESPACE();
namespace expertd::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
using Ints = hn::Rebind<std::int32_t, Floats>;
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

// The same for bytes, as integers.
template <typename Byte>
HWY_INLINE hn::Vec<Ints> LoadInts(const void* data, std::int64_t vector) {
  const Byte* first = static_cast<const Byte*>(data) + vector * hn::Lanes(Floats());
  return hn::PromoteTo(Ints(), hn::LoadU(hn::Rebind<Byte, Floats>(), first));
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

// A vector of E4M3 numbers, over 2^8: that is what a code is when shifted into an F16's bits.
HWY_INLINE Vector LoadSmallE4m3(const void* data, std::int64_t vector) {
  return FromF16Bits(hn::ShiftLeft<7>(LoadBytes(data, vector)), 0xBF80);
}

// The base of a codec whose panels hold scales of this type, and no zero points.
template <DType kType>
struct ScalesIn {
  static constexpr int kScaleBytes = SizeOf(kType);

  static void PackScale(float scale, int /*zero_point*/, std::byte* out) {
    Convert(DType::kF32, &scale, kType, out, 1);
  }

  static Vector Load(const void* scales, std::int64_t vector) {
    if constexpr (kType == DType::kF8E8M0) {  // The least becomes 0, and NaN infinity.
      return hn::BitCast(Floats(), hn::ShiftLeft<23>(LoadInts<std::uint8_t>(scales, vector)));
    } else if constexpr (kType == DType::kBF16) {
      return LoadFloats<hwy::bfloat16_t>(scales, vector);
    } else {
      static_assert(kType == DType::kF32);
      return LoadFloats<float>(scales, vector);
    }
  }
};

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
