#include "kernels/cpu/panels.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "model/formats.h"

// Highway compiles this file once for each SIMD target, and picks one at run time.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/panels.cc"
#include "hwy/foreach_target.h"
// This must follow it.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace expertd::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;

using Shorts = hn::Rebind<std::int16_t, Floats>;

static_assert(2 * hn::MaxLanes(Floats()) <= kMaxPanelWidth);

// Two sums a row, and a few more vectors, must fit in the registers.
constexpr int kMostRows = HWY_TARGET <= HWY_AVX3 ? 12 : 6;

template <typename Element>
HWY_INLINE Vector LoadFloats(const void* data, std::int64_t vector) {
  const Element* first = static_cast<const Element*>(data) + vector * hn::Lanes(Floats());
  if constexpr (hwy::IsSame<Element, float>()) {
    return hn::LoadU(Floats(), first);
  } else {
    return hn::PromoteTo(Floats(), hn::LoadU(hn::Rebind<Element, Floats>(), first));
  }
}

HWY_INLINE hn::Vec<Shorts> LoadBytes(const void* data, std::int64_t vector) {
  const auto* first = static_cast<const std::int8_t*>(data) + vector * hn::Lanes(Floats());
  return hn::PromoteTo(Shorts(), hn::LoadU(hn::Rebind<std::int8_t, Floats>(), first));
}

// Codes become floats by way of F16, whose conversion handles subnormals at full speed.
HWY_INLINE Vector FromF16Bits(hn::Vec<Shorts> bits, std::uint16_t mask) {
  const auto kept = hn::And(bits, hn::Set(Shorts(), static_cast<std::int16_t>(mask)));
  return hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), kept));
}

// A decoder gives the weights of one input, for `half` 0 or 1 of the panel, within one group.
template <typename Element>
struct PlainDecoder {
  static constexpr int kGroup = std::numeric_limits<int>::max();
  static Vector Scale(const Panel& /*panel*/, std::int64_t /*vector*/) {
    return hn::Zero(Floats());
  }
  static Vector Weights(const Panel& panel, std::int64_t input, int half, Vector /*scale*/) {
    return LoadFloats<Element>(panel.codes, 2 * input + half);
  }
};

struct Fp8Decoder {
  static constexpr int kGroup = kFp8Group;
  static Vector Scale(const Panel& panel, std::int64_t vector) {
    return hn::Mul(LoadFloats<float>(panel.scales, vector), hn::Set(Floats(), 0x1p8F));
  }
  static Vector Weights(const Panel& panel, std::int64_t input, int half, Vector scale) {
    const auto bits = hn::ShiftLeft<7>(LoadBytes(panel.codes, 2 * input + half));
    return hn::Mul(FromF16Bits(bits, 0xBF80), scale);
  }
};

struct Mxfp4Decoder {
  static constexpr int kGroup = kMxfp4Group;
  static Vector Scale(const Panel& panel, std::int64_t vector) {
    return hn::Mul(LoadFloats<hwy::bfloat16_t>(panel.scales, vector), hn::Set(Floats(), 0x1p14F));
  }
  static Vector Weights(const Panel& panel, std::int64_t input, int half, Vector scale) {
    const auto bytes = LoadBytes(panel.codes, input);
    const auto bits = half == 0 ? hn::ShiftRight<3>(hn::ShiftLeft<12>(bytes))  // Keeps the sign.
                                : hn::ShiftLeft<5>(bytes);
    return hn::Mul(FromF16Bits(bits, 0x8E00), scale);
  }
};

// Asks for the weights ahead, evenly over all the passes that the rows make through this panel, so
// that memory is never idle. Prefetching past the matrix is harmless.
class Prefetcher {
 public:
  Prefetcher(const Panel& panel, std::size_t rows) {
    const std::int64_t bytes =
        Encoding{panel.dtype}.BytesOf({2 * static_cast<int>(hn::Lanes(Floats())), 1});
    const std::int64_t passes = CeilDiv(static_cast<int>(rows), kMostRows);
    next_ = static_cast<const std::byte*>(panel.codes) + (passes > 1 ? bytes * panel.inputs : 4096);
    stride_ = CeilDiv(bytes, static_cast<int>(passes));
  }

  void Step() { __builtin_prefetch(std::exchange(next_, next_ + stride_), 0, 2); }

 private:
  const std::byte* next_;
  std::int64_t stride_;
};

// Multiplies rows kRows at a time, and hands the rest to the next smaller size.
template <typename Decoder, int kRows>
HWY_FLATTEN void MultiplyRows(const Panel& panel, std::span<const float* const> rows, float* sums,
                              Prefetcher ahead) {
  const Floats d;
  const std::size_t lanes = hn::Lanes(d);
  for (; rows.size() >= kRows; rows = rows.subspan(kRows)) {
    Vector low[kRows];
    Vector high[kRows];
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) low[r] = high[r] = hn::Zero(d);
    for (std::int64_t i = 0, group = 0; i < panel.inputs; ++group) {
      const Vector low_scale = Decoder::Scale(panel, 2 * group);
      const Vector high_scale = Decoder::Scale(panel, 2 * group + 1);
      for (const auto end = std::min<std::int64_t>(i + Decoder::kGroup, panel.inputs); i < end;
           ++i) {
        ahead.Step();
        const Vector low_weights = Decoder::Weights(panel, i, 0, low_scale);
        const Vector high_weights = Decoder::Weights(panel, i, 1, high_scale);
#pragma GCC unroll 12
        for (int r = 0; r < kRows; ++r) {
          const Vector value = hn::Set(d, rows[r][i]);
          low[r] = hn::MulAdd(low_weights, value, low[r]);
          high[r] = hn::MulAdd(high_weights, value, high[r]);
        }
      }
    }
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r, sums += 2 * lanes) {
      hn::StoreU(low[r], d, sums);
      hn::StoreU(high[r], d, sums + lanes);
    }
  }
  if constexpr (kRows > 1) MultiplyRows<Decoder, kRows - 1>(panel, rows, sums, ahead);
}

void MultiplyPanelOnTarget(const Panel& panel, std::span<const float* const> rows, float* sums) {
  const Prefetcher ahead(panel, rows.size());
  switch (panel.dtype) {
    case DType::kBF16:
      return MultiplyRows<PlainDecoder<hwy::bfloat16_t>, kMostRows>(panel, rows, sums, ahead);
    case DType::kF16:
      return MultiplyRows<PlainDecoder<hwy::float16_t>, kMostRows>(panel, rows, sums, ahead);
    case DType::kF8E4M3:
      return MultiplyRows<Fp8Decoder, kMostRows>(panel, rows, sums, ahead);
    case DType::kU8:
      return MultiplyRows<Mxfp4Decoder, kMostRows>(panel, rows, sums, ahead);
    default:
      return MultiplyRows<PlainDecoder<float>, kMostRows>(panel, rows, sums, ahead);
  }
}

int PanelWidthOnTarget() { return 2 * static_cast<int>(hn::Lanes(Floats())); }

const char* NameOfTarget() { return hwy::TargetName(HWY_TARGET); }

}  // namespace expertd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace expertd::cpu {

HWY_EXPORT(MultiplyPanelOnTarget);
HWY_EXPORT(PanelWidthOnTarget);
HWY_EXPORT(NameOfTarget);

int PanelWidth() { return HWY_DYNAMIC_DISPATCH(PanelWidthOnTarget)(); }

const char* SimdTarget() { return HWY_DYNAMIC_DISPATCH(NameOfTarget)(); }

void MultiplyPanel(const Panel& panel, std::span<const float* const> rows, float* sums) {
  HWY_DYNAMIC_DISPATCH(MultiplyPanelOnTarget)(panel, rows, sums);
}

}  // namespace expertd::cpu
#endif
