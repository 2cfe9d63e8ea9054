#include "tensor/dtype.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <utility>

#include "absl/strings/str_join.h"
#include "base/status.h"

namespace expertd {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors are little-endian");

constexpr auto kNames = std::to_array<std::pair<DType, std::string_view>>({
    {DType::kBF16, "BF16"},
    {DType::kF16, "F16"},
    {DType::kF32, "F32"},
    {DType::kI32, "I32"},
    {DType::kI64, "I64"},
    {DType::kF8E4M3, "F8_E4M3"},
    {DType::kF8E8M0, "F8_E8M0"},
    {DType::kI8, "I8"},
    {DType::kU8, "U8"},
});

struct Bf16Element {
  using Bits = std::uint16_t;
  static float Widen(Bits bits) { return Bf16ToFloat(bits); }
  static Bits Narrow(float value) { return FloatToBf16(value); }
};

struct F16Element {
  using Bits = std::uint16_t;
  static constexpr std::uint32_t kRebias = (127U - 15U) << 23;

  static float Widen(Bits bits) {
    const std::uint32_t magnitude = bits & 0x7FFFU;
    float value = std::bit_cast<float>((magnitude << 13) + kRebias);
    if (magnitude < 0x0400U) value = static_cast<float>(magnitude) * 0x1p-24F;
    if (magnitude >= 0x7C00U) value = std::bit_cast<float>((magnitude << 13) | 0x7F800000U);
    return (bits & 0x8000U) != 0 ? -value : value;
  }

  static Bits Narrow(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
    if (magnitude > 0x7F800000U) return 0x7FFF;
    std::uint32_t half = (magnitude - kRebias + 0xFFFU + ((magnitude >> 13) & 1U)) >> 13;
    if (magnitude < kRebias + (1U << 23)) {
      // Floats just above 0.5 are 2^-24 apart, as subnormal halves are, so the sum does the
      // rounding.
      half = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7FFU;
    }
    return static_cast<Bits>(((bits >> 16) & 0x8000U) | std::min(half, 0x7C00U));
  }
};

// It has no infinity: magnitudes above 448 saturate.
struct E4m3Element {
  using Bits = std::uint8_t;
  static constexpr std::uint32_t kRebias = (127U - 7U) << 23;

  static float Widen(Bits bits) {
    const std::uint32_t magnitude = bits & 0x7FU;
    float value = std::bit_cast<float>((magnitude << 20) + kRebias);
    if (magnitude < 0x08U) value = static_cast<float>(magnitude) * 0x1p-9F;
    if (magnitude == 0x7FU) value = std::numeric_limits<float>::quiet_NaN();
    return (bits & 0x80U) != 0 ? -value : value;
  }

  static Bits Narrow(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
    if (magnitude > 0x7F800000U) return 0x7F;
    std::uint32_t code = (magnitude - kRebias + 0x7FFFFU + ((magnitude >> 20) & 1U)) >> 20;
    if (magnitude < kRebias + (1U << 23)) {
      code = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0x1p14F) & 0xFU;
    }
    return static_cast<Bits>(((bits >> 24) & 0x80U) | std::min(code, 0x7EU));
  }
};

// A power of two. Narrowing keeps the exponent alone.
struct E8m0Element {
  using Bits = std::uint8_t;

  static float Widen(Bits bits) {
    const std::uint32_t top_of_fraction = bits == 0 || bits == 0xFF ? 1U << 22 : 0;  // 2^-127, NaN
    return std::bit_cast<float>(std::uint32_t{bits} << 23 | top_of_fraction);
  }

  static Bits Narrow(float value) {
    return static_cast<Bits>(std::bit_cast<std::uint32_t>(value) >> 23);
  }
};

struct F32Element {
  using Bits = float;
  static float Widen(Bits bits) { return bits; }
  static Bits Narrow(float value) { return value; }
};

template <typename Visitor>
void WithElement(DType dtype, const Visitor& visit) {
  switch (dtype) {
    case DType::kBF16:
      return visit(Bf16Element{});
    case DType::kF16:
      return visit(F16Element{});
    case DType::kF32:
      return visit(F32Element{});
    case DType::kF8E4M3:
      return visit(E4m3Element{});
    case DType::kF8E8M0:
      return visit(E8m0Element{});
    default:
      std::abort();
  }
}

template <typename From, typename To>
void ConvertElements(const std::byte* source, std::byte* destination, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    typename From::Bits in;
    std::memcpy(&in, source + i * sizeof in, sizeof in);
    const typename To::Bits out = To::Narrow(From::Widen(in));
    std::memcpy(destination + i * sizeof out, &out, sizeof out);
  }
}

}  // namespace

std::string_view NameOf(DType dtype) {
  const auto* entry = std::ranges::find(kNames, dtype, [](const auto& e) { return e.first; });
  return entry == kNames.end() ? "an unknown dtype" : entry->second;
}

std::optional<DType> DTypeNamed(std::string_view name) {
  const auto* entry = std::ranges::find(kNames, name, [](const auto& e) { return e.second; });
  if (entry == kNames.end()) return std::nullopt;
  return entry->first;
}

std::string ShapeText(std::span<const std::int64_t> shape) {
  constexpr std::size_t kMostShown = 8;
  return absl::StrCat("[", absl::StrJoin(shape.first(std::min(shape.size(), kMostShown)), ", "),
                      shape.size() > kMostShown ? ", ...]" : "]");
}

absl::Status CheckByteCount(DType dtype, std::span<const std::int64_t> shape, std::int64_t bytes) {
  std::int64_t expected = SizeOf(dtype);
  for (const std::int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(expected, extent, &expected)) {
      return Invalid("the shape ", ShapeText(shape), " is impossible");
    }
  }
  if (expected == bytes) return absl::OkStatus();
  return Invalid("expected ", expected, " bytes for ", DTypeText(dtype), " ", ShapeText(shape),
                 ", got ", bytes);
}

void Convert(DType from, const void* source, DType to, void* destination, std::int64_t count) {
  const auto* in = static_cast<const std::byte*>(source);
  auto* out = static_cast<std::byte*>(destination);
  if (from == to) {
    std::copy_n(in, count * SizeOf(from), out);
    return;
  }
  WithElement(from, [&]<typename From>(From) {
    WithElement(to, [&]<typename To>(To) { ConvertElements<From, To>(in, out, count); });
  });
}

void RoundTo(DType dtype, std::span<float> values) {
  WithElement(dtype, [&]<typename Element>(Element) {
    for (float& value : values) value = Element::Widen(Element::Narrow(value));
  });
}

}  // namespace expertd
