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

// Asks for the weights ahead, evenly over all the passes that the rows make through these panels,
// so that memory is never idle. Prefetching past the matrix is harmless.
class Prefetcher {
 public:
  Prefetcher(std::span<const Panel> panels, std::size_t rows) {
    const PanelType& type = panels[0].type;
    if (panels.size() > 1) {
      const std::int64_t bytes = (panels[1].codes - panels[0].codes) * std::ssize(panels);
      next_ = panels[0].codes + bytes;
      stride_ = CeilDiv(bytes, type.inputs);
      return;
    }
    const std::int64_t bytes =
        type.encoding.BytesOf({2 * static_cast<int>(hn::Lanes(Floats())), 1});
    const std::int64_t passes = CeilDiv(static_cast<int>(rows), kMostRows);
    next_ = panels[0].codes + (passes > 1 ? bytes * type.inputs : 4096);
    stride_ = CeilDiv(bytes, static_cast<int>(passes));
  }

  void Step() { __builtin_prefetch(std::exchange(next_, next_ + stride_), 0, 2); }

 private:
  const std::byte* next_;
  std::int64_t stride_;
};

// The sums of kRows rows with one panel, in registers.
template <typename Codec, int kRows>
class PanelSums {
 public:
  HWY_INLINE void Start(const Panel& panel) {
    codes_ = panel.codes;
    scales_ = panel.scales;
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) low_[r] = high_[r] = hn::Zero(Floats());
  }

  HWY_INLINE void StartGroup(std::int64_t group) {
    low_scales_ = Codec::LoadScales(scales_, 2 * group);
    high_scales_ = Codec::LoadScales(scales_, 2 * group + 1);
  }

  HWY_INLINE void Add(std::span<const float* const> rows, std::int64_t input) {
    const Vector low_weights = Codec::Decode(codes_, input, 0, low_scales_);
    const Vector high_weights = Codec::Decode(codes_, input, 1, high_scales_);
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) {
      const Vector value = hn::Set(Floats(), rows[r][input]);
      low_[r] = hn::MulAdd(low_weights, value, low_[r]);
      high_[r] = hn::MulAdd(high_weights, value, high_[r]);
    }
  }

  // Returns the end of what it wrote.
  HWY_INLINE float* Store(float* sums) const {
    const Floats d;
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r, sums += 2 * hn::Lanes(d)) {
      hn::StoreU(low_[r], d, sums);
      hn::StoreU(high_[r], d, sums + hn::Lanes(d));
    }
    return sums;
  }

 private:
  const std::byte* codes_;
  const std::byte* scales_;
  decltype(Codec::LoadScales(nullptr, 0)) low_scales_, high_scales_;
  Vector low_[kRows];
  Vector high_[kRows];
};

// Multiplies rows kRows at a time, and hands the rest to the next smaller size.
template <typename Codec, int kRows, bool kPair = false>
HWY_FLATTEN void MultiplyRows(const Panel* panels, std::span<const float* const> rows, float* sums,
                              Prefetcher ahead) {
  const int inputs = panels[0].type.inputs;
  const int group_size = panels[0].type.group;
  for (; rows.size() >= kRows; rows = rows.subspan(kRows)) {
    PanelSums<Codec, kRows> first;
    PanelSums<Codec, kRows> second;
    first.Start(panels[0]);
    if constexpr (kPair) second.Start(panels[1]);
    for (std::int64_t i = 0, group = 0; i < inputs; ++group) {
      first.StartGroup(group);
      if constexpr (kPair) second.StartGroup(group);
      for (const auto end = std::min<std::int64_t>(i + group_size, inputs); i < end; ++i) {
        ahead.Step();
        first.Add(rows, i);
        if constexpr (kPair) second.Add(rows, i);
      }
    }
    sums = first.Store(sums);
    if constexpr (kPair) sums = second.Store(sums);
  }
  if constexpr (kRows > 1) MultiplyRows<Codec, kRows - 1>(panels, rows, sums, ahead);
}

void MultiplyPanelsOnTarget(std::span<const Panel> panels, std::span<const float* const> rows,
                            float* sums) {
  const Prefetcher ahead(panels, rows.size());
  WithCodec(panels[0].type.encoding, [&]<typename Codec>(Codec) {
    if (panels.size() == 1) return MultiplyRows<Codec, kMostRows>(panels.data(), rows, sums, ahead);
    static_assert(kPanelsForOneRow == 2);
    MultiplyRows<Codec, 1, /*kPair=*/true>(panels.data(), rows, sums, ahead);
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

HWY_EXPORT(MultiplyPanelsOnTarget);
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

void MultiplyPanels(std::span<const Panel> panels, std::span<const float* const> rows,
                    float* sums) {
  HWY_DYNAMIC_DISPATCH(MultiplyPanelsOnTarget)(panels, rows, sums);
}

}  // namespace expertd::cpu
#endif
