#include "kernels/cpu/panels.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "tensor/dtype.h"

// Highway compiles this file once for each SIMD target, and picks one at run time.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/panels.cc"
#include "hwy/foreach_target.h"
// These must follow it.
#include "hwy/highway.h"
#include "kernels/cpu/formats/codecs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace expertd::cpu::HWY_NAMESPACE {

static_assert(2 * hn::MaxLanes(Floats()) <= kMaxPanelWidth, "a panel is two vectors wide");

// Two sums a row, and a few more vectors, must fit in the registers.
constexpr int kMostRows = HWY_TARGET <= HWY_AVX3 ? 12 : 6;

// Asks for the weights ahead, evenly over all the passes that the rows make through this panel, so
// that memory is never idle. Prefetching past the matrix is harmless.
class Prefetcher {
 public:
  Prefetcher(const Panel& panel, std::size_t rows) {
    const std::int64_t bytes =
        panel.type.encoding.BytesOf({2 * static_cast<int>(hn::Lanes(Floats())), 1});
    const std::int64_t passes = CeilDiv(static_cast<int>(rows), kMostRows);
    next_ = panel.codes + (passes > 1 ? bytes * panel.type.inputs : 4096);
    stride_ = CeilDiv(bytes, static_cast<int>(passes));
  }

  void Step() { __builtin_prefetch(std::exchange(next_, next_ + stride_), 0, 2); }

 private:
  const std::byte* next_;
  std::int64_t stride_;
};

// Multiplies rows kRows at a time, and hands the rest to the next smaller size.
template <typename Codec, int kRows>
HWY_FLATTEN void MultiplyRows(const Panel& panel, std::span<const float* const> rows, float* sums,
                              Prefetcher ahead) {
  const Floats d;
  const std::size_t lanes = hn::Lanes(d);
  for (; rows.size() >= kRows; rows = rows.subspan(kRows)) {
    Vector low[kRows];
    Vector high[kRows];
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) low[r] = high[r] = hn::Zero(d);
    for (std::int64_t i = 0, group = 0; i < panel.type.inputs; ++group) {
      const auto low_scale = Codec::LoadScales(panel.scales, 2 * group);
      const auto high_scale = Codec::LoadScales(panel.scales, 2 * group + 1);
      for (const auto end = std::min<std::int64_t>(i + panel.type.group, panel.type.inputs);
           i < end; ++i) {
        ahead.Step();
        const Vector low_weights = Codec::Decode(panel.codes, i, 0, low_scale);
        const Vector high_weights = Codec::Decode(panel.codes, i, 1, high_scale);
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
  if constexpr (kRows > 1) MultiplyRows<Codec, kRows - 1>(panel, rows, sums, ahead);
}

void MultiplyPanelOnTarget(const Panel& panel, std::span<const float* const> rows, float* sums) {
  const Prefetcher ahead(panel, rows.size());
  WithCodec(panel.type.encoding, [&]<typename Codec>(Codec) {
    MultiplyRows<Codec, kMostRows>(panel, rows, sums, ahead);
  });
}

int ScaleBytesOnTarget(const PanelType& type) {
  int bytes = 0;
  WithCodec(type.encoding, [&]<typename Codec>(Codec) { bytes = Codec::kScaleBytes; });
  return bytes;
}

void PackOutputOnTarget(const PanelType& type, const OutputWeights& output, int lane,
                        std::byte* codes, std::byte* scales) {
  WithCodec(type.encoding, [&]<typename Codec>(Codec) {
    const auto set_scale = [&](int group, float scale) {
      const std::size_t index = 2 * hn::Lanes(Floats()) * group + lane;
      Codec::PackScale(scale, output.zero_points[group], scales + index * Codec::kScaleBytes);
    };
    for (int group = 0; group < type.scale_groups(); ++group)
      set_scale(group, output.scales[group]);
    Codec::Pack(output.codes, type.inputs, lane, codes);
    if constexpr (requires { &Codec::IsNan; }) {
      for (int i = 0; i < type.inputs; ++i) {
        if (Codec::IsNan(output.codes, i)) set_scale(i / type.group, std::nanf(""));
      }
    }
  });
}

int PanelWidthOnTarget() { return 2 * static_cast<int>(hn::Lanes(Floats())); }

const char* NameOfTarget() { return hwy::TargetName(HWY_TARGET); }

}  // namespace expertd::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace expertd::cpu {

HWY_EXPORT(MultiplyPanelOnTarget);
HWY_EXPORT(ScaleBytesOnTarget);
HWY_EXPORT(PackOutputOnTarget);
HWY_EXPORT(PanelWidthOnTarget);
HWY_EXPORT(NameOfTarget);

int PanelWidth() { return HWY_DYNAMIC_DISPATCH(PanelWidthOnTarget)(); }

const char* SimdTarget() { return HWY_DYNAMIC_DISPATCH(NameOfTarget)(); }

int ScaleBytesOf(const PanelType& type) { return HWY_DYNAMIC_DISPATCH(ScaleBytesOnTarget)(type); }

void PackOutput(const PanelType& type, const OutputWeights& output, int lane, std::byte* codes,
                std::byte* scales) {
  HWY_DYNAMIC_DISPATCH(PackOutputOnTarget)(type, output, lane, codes, scales);
}

void MultiplyPanel(const Panel& panel, std::span<const float* const> rows, float* sums) {
  HWY_DYNAMIC_DISPATCH(MultiplyPanelOnTarget)(panel, rows, sums);
}

}  // namespace expertd::cpu
#endif
