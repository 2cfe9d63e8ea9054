#include "kernels/cpu/panels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <concepts>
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
// Up to this many rows, 4-bit codes are widened in registers. More rows share them through L1.
constexpr int kFewRows = 6;

// Asks for the weights ahead, evenly over all the passes that the rows make through these panels,
// so that memory is never idle. Prefetching past the matrix is harmless.
class Prefetcher {
 public:
  Prefetcher() = default;  // For weights that are in the cache.
  Prefetcher(std::span<const Panel> panels, int passes) {
    const PanelType& type = panels[0].type;
    if (panels.size() > 1) {
      const std::int64_t bytes = (panels[1].codes - panels[0].codes) * std::ssize(panels);
      next_ = panels[0].codes + bytes;
      stride_ = CeilDiv(bytes, type.inputs);
      return;
    }
    const std::int64_t bytes =
        type.encoding.BytesOf({2 * static_cast<int>(hn::Lanes(Floats())), 1});
    next_ = panels[0].codes + (passes > 1 ? bytes * type.inputs : 4096);
    stride_ = CeilDiv(bytes, passes);
  }

  void Advance(int inputs) {
    __builtin_prefetch(std::exchange(next_, next_ + inputs * stride_), 0, 2);
  }

 private:
  const std::byte* next_ = nullptr;
  std::int64_t stride_ = 0;
};

// Sums of kRows rows with one panel, in registers.
template <int kRows>
struct Accumulators {
  HWY_INLINE void Clear() {
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) low[r] = high[r] = hn::Zero(Floats());
  }

  HWY_INLINE void Add(const float* const* rows, std::int64_t input, Vector low_weights,
                      Vector high_weights) {
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) {
      const Vector value = hn::Set(Floats(), rows[r][input]);
      low[r] = hn::MulAdd(low_weights, value, low[r]);
      high[r] = hn::MulAdd(high_weights, value, high[r]);
    }
  }

  // Calls `visit(sums, half, where they belong in out)` for each vector.
  template <typename Visitor>
  HWY_INLINE void ForEach(float* out, const Visitor& visit) const {
    const std::size_t lanes = hn::Lanes(Floats());
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r, out += 2 * lanes) {
      visit(low[r], 0, out);
      visit(high[r], 1, out + lanes);
    }
  }

  HWY_INLINE void Store(float* out) const {
    ForEach(out,
            [](Vector sums, int /*half*/, float* to) HWY_ATTR { hn::StoreU(sums, Floats(), to); });
  }

  Vector low[kRows];
  Vector high[kRows];
};

// Multiplies kRows rows with one panel, into `out` [kRows, PanelWidth()]. It scales each weight.
template <typename Codec, int kRows>
class PanelProduct {
 public:
  static constexpr int kInputsPerStep = 1;

  HWY_INLINE void Start(const Panel& panel, float* out) {
    codes_ = panel.codes;
    scales_ = panel.scales;
    out_ = out;
    sums_.Clear();
  }

  HWY_INLINE void StartGroup(std::int64_t group) {
    low_scales_ = Codec::LoadScales(scales_, 2 * group);
    high_scales_ = Codec::LoadScales(scales_, 2 * group + 1);
  }

  HWY_INLINE void StartStep(std::int64_t /*step*/) {}

  HWY_INLINE void Add(const float* const* rows, std::int64_t step, int /*index*/) {
    sums_.Add(rows, step, Codec::Decode(codes_, step, 0, low_scales_),
              Codec::Decode(codes_, step, 1, high_scales_));
  }

  HWY_INLINE void EndGroup(std::int64_t /*group*/) {}

  HWY_INLINE void End() const { sums_.Store(out_); }

 private:
  const std::byte* codes_;
  const std::byte* scales_;
  float* out_;
  decltype(Codec::LoadScales(nullptr, 0)) low_scales_, high_scales_;
  Accumulators<kRows> sums_;
};

// The same for 4-bit codes, whose decoding and not their reading bounds a few rows. It sums each
// group with unscaled weights, and adds those sums, scaled, to `out`.
template <typename Codec, int kRows>
  requires requires { &Codec::LoadGroupScales; }
class PanelProduct<Codec, kRows> {
 public:
  static constexpr int kInputsPerStep = Codec::kInputsPerStep;

  HWY_INLINE void Start(const Panel& panel, float* out) {
    codes_ = panel.codes;
    scales_ = panel.scales;
    out_ = out;
  }

  HWY_INLINE void StartGroup(std::int64_t group) {
    low_key_ = Codec::LoadKey(scales_, 2 * group);
    high_key_ = Codec::LoadKey(scales_, 2 * group + 1);
    sums_.Clear();
  }

  HWY_INLINE void StartStep(std::int64_t step) {
    low_ = Codec::LoadStep(codes_, step, 0, low_key_);
    high_ = Codec::LoadStep(codes_, step, 1, high_key_);
  }

  HWY_INLINE void Add(const float* const* rows, std::int64_t step, int index) {
    sums_.Add(rows, step * kInputsPerStep + index, Codec::Widen(low_, index),
              Codec::Widen(high_, index));
  }

  HWY_INLINE void EndGroup(std::int64_t group) {
    const Vector factors[] = {Codec::LoadGroupScales(scales_, 2 * group),
                              Codec::LoadGroupScales(scales_, 2 * group + 1)};
    sums_.ForEach(out_, [&](Vector sums, int half, float* total) HWY_ATTR {
      hn::StoreU(hn::MulAdd(sums, factors[half], hn::LoadU(Floats(), total)), Floats(), total);
    });
  }

  HWY_INLINE void End() const {}

 private:
  const std::byte* codes_;
  const std::byte* scales_;
  float* out_;
  decltype(Codec::LoadKey(nullptr, 0)) low_key_, high_key_;
  decltype(Codec::LoadStep(nullptr, 0, 0, low_key_)) low_, high_;  // This step's weights.
  Accumulators<kRows> sums_;
};

// Multiplies rows kRows at a time, and hands the rest to the next smaller size.
template <typename Codec, int kRows, bool kPair = false>
HWY_FLATTEN void MultiplyRows(const Panel* panels, std::span<const float* const> rows, float* sums,
                              Prefetcher ahead) {
  using Product = PanelProduct<Codec, kRows>;
  constexpr int kInputsPerPrefetch = std::min(Product::kInputsPerStep, 2);
  const int steps = panels[0].type.inputs / Product::kInputsPerStep;
  const int steps_per_group = panels[0].type.group / Product::kInputsPerStep;
  const std::size_t sums_per_panel = std::size_t{2} * kRows * hn::Lanes(Floats());
  for (; rows.size() >= kRows; rows = rows.subspan(kRows), sums += sums_per_panel) {
    Product first;
    Product second;
    first.Start(panels[0], sums);
    if constexpr (kPair) second.Start(panels[1], sums + sums_per_panel);
    for (std::int64_t step = 0, group = 0; step < steps; ++group) {
      first.StartGroup(group);
      if constexpr (kPair) second.StartGroup(group);
      for (const auto end = std::min<std::int64_t>(step + steps_per_group, steps); step < end;
           ++step) {
        first.StartStep(step);
        if constexpr (kPair) second.StartStep(step);
#pragma GCC unroll 4
        for (int index = 0; index < Product::kInputsPerStep; ++index) {
          if (!std::same_as<Codec, WidenedCodec> && index % kInputsPerPrefetch == 0)
            ahead.Advance(kInputsPerPrefetch);
          first.Add(rows.data(), step, index);
          if constexpr (kPair) second.Add(rows.data(), step, index);
        }
      }
      first.EndGroup(group);
      if constexpr (kPair) second.EndGroup(group);
    }
    first.End();
    if constexpr (kPair) second.End();
  }
  if constexpr (kRows > 1) MultiplyRows<Codec, kRows - 1>(panels, rows, sums, ahead);
}

// Widens a part of the panel at a time into L1, where all the rows share it.
template <typename Codec>
void MultiplyWidened(const Panel& panel, std::span<const float* const> rows, float* sums,
                     Prefetcher ahead) {
  const Floats d;
  const std::size_t lanes = hn::Lanes(d);
  constexpr int kStep = Codec::kInputsPerStep;
  HWY_ALIGN float weights[hn::MaxLanes(d) * 2 * kMaxScaleGroup];
  HWY_ALIGN float scales[hn::MaxLanes(d) * 2 * (kMaxScaleGroup / kStep)];
  Panel part = {panel.type, reinterpret_cast<std::byte*>(weights),
                reinterpret_cast<std::byte*>(scales)};
  const int group_size = panel.type.group;
  const int part_size = kMaxScaleGroup / group_size * group_size;
  for (int first = 0; first < panel.type.inputs; first += part_size) {
    part.type.inputs = std::min(part_size, panel.type.inputs - first);
    for (int i = 0, group = 0; i < part.type.inputs; i += group_size, ++group) {
      const int end = std::min(i + group_size, part.type.inputs);
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const int vector = 2 * (first / group_size + group) + half;
        hn::Store(Codec::LoadGroupScales(panel.scales, vector), d,
                  scales + (2 * group + half) * lanes);
        const auto key = Codec::LoadKey(panel.scales, vector);
        for (std::size_t input = i; input < static_cast<std::size_t>(end); input += kStep) {
          ahead.Advance(kStep / 2);
          const auto step = Codec::LoadStep(panel.codes, (first + input) / kStep, half, key);
#pragma GCC unroll 4
          for (int index = 0; index < kStep; ++index) {
            hn::Store(Codec::Widen(step, index), d, weights + (2 * (input + index) + half) * lanes);
          }
        }
      }
    }
    std::array<const float*, kMaxRows> parts_of_rows;
    for (std::size_t r = 0; r < rows.size(); ++r) parts_of_rows[r] = rows[r] + first;
    MultiplyRows<WidenedCodec, kMostRows>(&part, {parts_of_rows.data(), rows.size()}, sums, {});
  }
}

template <typename Codec>
void Multiply(std::span<const Panel> panels, std::span<const float* const> rows, float* sums) {
  const Prefetcher ahead(panels, CeilDiv(static_cast<int>(rows.size()), kMostRows));
  if (panels.size() == 1) return MultiplyRows<Codec, kMostRows>(panels.data(), rows, sums, ahead);
  MultiplyRows<Codec, 1, /*kPair=*/true>(panels.data(), rows, sums, ahead);
}

template <std::derived_from<NibbleCodec> Codec>
void Multiply(std::span<const Panel> panels, std::span<const float* const> rows, float* sums) {
  const std::span totals(sums, panels.size() * rows.size() * 2 * hn::Lanes(Floats()));
  std::ranges::fill(totals, 0.0F);
  const Prefetcher ahead(panels, /*passes=*/1);
  if (panels.size() > 1) {
    MultiplyRows<Codec, 1, /*kPair=*/true>(panels.data(), rows, sums, ahead);
  } else if (rows.size() <= kFewRows) {
    MultiplyRows<Codec, kFewRows>(panels.data(), rows, sums, ahead);
  } else {
    MultiplyWidened<Codec>(panels[0], rows, sums, ahead);
  }
  for (float& total : totals) total *= Codec::kSumFactor;
}

void MultiplyPanelsOnTarget(std::span<const Panel> panels, std::span<const float* const> rows,
                            float* sums) {
  static_assert(kPanelsForOneRow == 2);
  WithCodec(panels[0].type.encoding,
            [&]<typename Codec>(Codec) { Multiply<Codec>(panels, rows, sums); });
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
