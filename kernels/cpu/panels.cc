#include "kernels/cpu/panels.h"

// Highway compiles this file once for each SIMD target, and picks one at run time.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/panels.cc"
#include "hwy/foreach_target.h"
// These must follow it.
#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace expertd::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;

// Two sums a row, and three more vectors, must fit in the registers.
constexpr int kMostRows = HWY_TARGET <= HWY_AVX3 ? 12 : 6;

template <typename Weight>
HWY_INLINE Vector LoadWeights(const Weight* weights) {
  if constexpr (hwy::IsSame<Weight, float>()) {
    return hn::LoadU(Floats(), weights);
  } else {
    return hn::PromoteTo(Floats(), hn::LoadU(hn::Rebind<Weight, Floats>(), weights));
  }
}

HWY_INLINE Vector SwiGlu(Vector gate, Vector up) {
  const Floats d;
  const Vector exponent = hn::Min(hn::Neg(gate), hn::Set(d, 88.0F));  // Exp's range ends here.
  return hn::Mul(hn::Div(gate, hn::Add(hn::Set(d, 1.0F), hn::Exp(d, exponent))), up);
}

// Multiplies rows kRows at a time, and hands the rest to the next smaller size.
template <typename Weight, int kRows>
void MultiplyRows(const Panel& panel, std::span<const float* const> rows, bool swiglu, float* out,
                  std::int64_t stride) {
  const Floats d;
  const std::size_t lanes = hn::Lanes(d);
  for (; rows.size() >= kRows; rows = rows.subspan(kRows)) {
    Vector low[kRows];
    Vector high[kRows];
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) low[r] = high[r] = hn::Zero(d);
    const auto* weights = static_cast<const Weight*>(panel.weights);
    for (std::int64_t i = 0; i < panel.inputs; ++i, weights += 2 * lanes) {
      const Vector low_weights = LoadWeights(weights);
      const Vector high_weights = LoadWeights(weights + lanes);
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
        const Vector value = hn::Set(d, rows[r][i]);
        low[r] = hn::MulAdd(low_weights, value, low[r]);
        high[r] = hn::MulAdd(high_weights, value, high[r]);
      }
    }
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r, out += stride) {
      hn::StoreU(swiglu ? SwiGlu(low[r], high[r]) : low[r], d, out);
      if (!swiglu) hn::StoreU(high[r], d, out + lanes);
    }
  }
  if constexpr (kRows > 1) MultiplyRows<Weight, kRows - 1>(panel, rows, swiglu, out, stride);
}

void MultiplyPanelOnTarget(const Panel& panel, std::span<const float* const> rows, bool swiglu,
                           float* out, std::int64_t stride) {
  const auto multiply = panel.dtype == DType::kBF16  ? MultiplyRows<hwy::bfloat16_t, kMostRows>
                        : panel.dtype == DType::kF16 ? MultiplyRows<hwy::float16_t, kMostRows>
                                                     : MultiplyRows<float, kMostRows>;
  multiply(panel, rows, swiglu, out, stride);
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

void MultiplyPanel(const Panel& panel, std::span<const float* const> rows, bool swiglu, float* out,
                   std::int64_t stride) {
  HWY_DYNAMIC_DISPATCH(MultiplyPanelOnTarget)(panel, rows, swiglu, out, stride);
}

}  // namespace expertd::cpu
#endif
