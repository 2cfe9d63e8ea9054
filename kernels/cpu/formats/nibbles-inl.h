// What the codecs of 4-bit codes share. One vector holds the codes of four inputs for a whole
// panel:
//
//   32-bit lane l:  | byte 3 | byte 2 | byte 1 | byte 0 |   byte j is for input 4 * step + j
//   each byte:      | second half's output l | first half's output l |
//
// A codec turns a half's nibbles into signed bytes, a vector at a time, and those become floats.
#if defined(EXPERTD_CPU_FORMATS_NIBBLES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef EXPERTD_CPU_FORMATS_NIBBLES_INL_H_
#undef EXPERTD_CPU_FORMATS_NIBBLES_INL_H_
#else
#define EXPERTD_CPU_FORMATS_NIBBLES_INL_H_
#endif

#include "kernels/cpu/formats/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace expertd::cpu::HWY_NAMESPACE {

using Bytes = hn::Repartition<std::int8_t, Floats>;
using ByteVector = hn::Vec<Bytes>;

// Each lane with its byte `from` in the bytes that `mask` covers, and zeros in the others.
HWY_INLINE ByteVector SpreadByte(ByteVector bytes, std::uint32_t from, std::uint32_t mask) {
  constexpr std::uint32_t kEachByte = 0x01010101;
  constexpr std::uint32_t kZeros = 0x80808080;
  const auto indices_of = [&](std::uint32_t lane) {
    return ((4 * lane + from) * kEachByte & mask) | (kZeros & ~mask);
  };
  alignas(16)
      const std::uint32_t indices[] = {indices_of(0), indices_of(1), indices_of(2), indices_of(3)};
  return hn::TableLookupBytesOr0(
      bytes, hn::BitCast(Bytes(), hn::LoadDup128(hn::RebindToUnsigned<Floats>(), indices)));
}

struct NibbleCodec {
  static constexpr int kInputsPerStep = 4;

  // Widen leaves a byte at the top of its lane, which saves extending its sign.
  static constexpr float kWidenedUnit = 0x1p24F;

  static void Pack(const std::byte* row, int inputs, int lane, std::byte* codes) {
    const std::size_t lanes = hn::Lanes(Floats());
    const std::size_t half = lane / lanes;
    for (int i = 0; i < inputs; ++i) {
      const std::size_t word = i / kInputsPerStep * lanes + lane % lanes;
      codes[word * kInputsPerStep + i % kInputsPerStep] |=
          static_cast<std::byte>(NibbleAt(row, i) << 4 * half);
    }
  }

  static HWY_INLINE ByteVector LoadNibbles(const void* codes, std::int64_t step, int half) {
    const auto words = hn::BitCast(Ints(), LoadFloats<float>(codes, step));
    const auto shifted = half == 0 ? words : hn::ShiftRight<4>(words);
    return hn::And(hn::BitCast(Bytes(), shifted), hn::Set(Bytes(), 0xF));
  }

  // Byte `index` of each lane, times kWidenedUnit. The three ways use different execution ports.
  static HWY_INLINE Vector Widen(ByteVector bytes, int index) {
    constexpr std::uint32_t kTopByte = 0xFF000000;
    auto words = hn::BitCast(Ints(), bytes);
    if (index == 0) {
      words = hn::ShiftLeft<24>(words);
    } else if (index == 3) {
      words = hn::And(words, hn::Set(Ints(), static_cast<std::int32_t>(kTopByte)));
    } else {
      words = hn::BitCast(Ints(), SpreadByte(bytes, index, kTopByte));
    }
    return hn::ConvertTo(Floats(), words);
  }
};

// Reads what a NibbleCodec's Widen and LoadGroupScales gave, from panels of floats.
struct WidenedCodec {
  static constexpr int kInputsPerStep = 1;

  static Vector LoadGroupScales(const void* scales, std::int64_t vector) {
    return LoadFloats<float>(scales, vector);
  }

  static int LoadKey(const void* /*scales*/, std::int64_t /*vector*/) { return 0; }

  static Vector LoadStep(const void* codes, std::int64_t step, int half, int /*key*/) {
    return LoadFloats<float>(codes, 2 * step + half);
  }

  static Vector Widen(Vector weights, int /*index*/) { return weights; }
};

}  // namespace expertd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
