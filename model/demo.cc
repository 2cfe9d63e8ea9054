#include "model/demo.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <numbers>
#include <numeric>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/parallel.h"
#include "base/status.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

// Presets have tens of billions of weights, so each is a table entry picked by bits of a hash.
constexpr int kLevels = 1 << 12;
constexpr int kFineLevels = 1 << 16;  // Enough to include the rare values, tiny and huge.
constexpr int kPicksPerHash = 4;

// SplitMix64's output function.
std::uint64_t Hash(std::uint64_t seed, std::uint64_t counter) {
  std::uint64_t z = seed + counter * 0x9E3779B97F4A7C15U;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9U;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBU;
  return z ^ (z >> 31);
}

// Those of a distribution that is symmetric about 0, by bisection.
std::vector<float> Quantiles(int count, double (*share_below)(double)) {
  std::vector<float> levels(count);
  for (int i = 0; i < count / 2; ++i) {
    double x = 0;
    for (int halvings = 0; halvings < 32; ++halvings) {
      x += (share_below(x) < (i + 0.5) / count ? 32.0 : -32.0) / (1U << halvings);
    }
    levels[i] = static_cast<float>(x);
    levels[count - 1 - i] = -levels[i];
  }
  return levels;
}

// Student's t with 3 degrees of freedom, scaled to a variance of 1.
double StudentShareBelow(double x) {
  return 0.5 + (x / (1 + x * x) + std::atan(x)) / std::numbers::pi;
}

double NormalShareBelow(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }

std::vector<std::byte> TableOf(std::vector<float> levels, float deviation, float mean,
                               DType dtype) {
  for (float& level : levels) level = level * deviation + mean;
  std::vector<std::byte> table(levels.size() * SizeOf(dtype));
  Convert(DType::kF32, levels.data(), dtype, table.data(), std::ssize(levels));
  return table;
}

// `table` has kCount elements.
template <typename Element, int kCount = kLevels>
void Pick(std::uint64_t seed, const void* table, std::span<std::byte> out) {
  using Picks = std::array<Element, kPicksPerHash>;
  const auto* levels = static_cast<const Element*>(table);
  const auto picks_at = [&](std::int64_t counter) {
    const std::uint64_t bits = Hash(seed, counter);
    Picks picks;
    for (int i = 0; i < kPicksPerHash; ++i) picks[i] = levels[(bits >> (16 * i)) % kCount];
    return picks;
  };
  const auto whole = static_cast<std::int64_t>(out.size() / sizeof(Picks));
  ForEachRun(whole, sizeof(Picks), [&](std::int64_t first, std::int64_t count) {
    for (std::int64_t i = first; i < first + count; ++i) {
      std::memcpy(&out[i * sizeof(Picks)], picks_at(i).data(), sizeof(Picks));
    }
  });
  const Picks last = picks_at(whole);
  std::ranges::copy(std::as_bytes(std::span(last)).first(out.size() % sizeof(Picks)),
                    out.subspan(whole * sizeof(Picks)).begin());
}

class DemoWeights final : public WeightSource {
 public:
  DemoWeights(const LayerSpec& spec, std::vector<int> layers, Format routed, Format others)
      : WeightSource(spec, std::move(layers)), routed_(routed), others_(others) {
    for (int number = 0; number < kNumRoles; ++number) {
      const auto role = static_cast<Role>(number);
      if (!IsLarge(role) || ShapeOf(spec, role).elements() == 0 ||
          EncodingOf({.role = role}).codes != CodeType::kBF16) {
        continue;
      }
      static const std::vector<float> student = Quantiles(kFineLevels, StudentShareBelow);
      heavy_tailed_[role] = TableOf(student, DeviationOf(role), 0, DType::kBF16);
    }
  }

  // Neighbouring blocks' scales differ, so that a mix-up shows.
  absl::Status ReadScales(MatrixId id, MatrixShape block, std::span<float> out) const override {
    const Encoding stored = EncodingOf(id);
    const float usual = DeviationOf(id.role) / DeviationOf(stored.codes) / TensorScaleOf(id);
    const float power = std::exp2(std::floor(std::log2(usual)));
    std::array<float, 4> scales =
        stored.scale_type == DType::kF8E8M0
            ? std::array{power / 2, power, power, power * 2}
            : std::array{usual * 0.6F, usual * 0.85F, usual * 1.1F, usual * 1.3F};
    // Integer formats hold no more of a scale than checkpoints' F16 does.
    RoundTo(stored.has_zero_points ? DType::kF16 : stored.scale_type, scales);
    PickForBlocks(id, ~SeedOf(id), block, scales, out);
    return absl::OkStatus();
  }

  absl::Status ReadZeroPoints(MatrixId id, MatrixShape block,
                              std::span<std::int8_t> out) const override {
    std::array<std::int8_t, 4> points = {};
    if (EncodingOf(id).has_zero_points) points = {-2, -1, 0, 1};
    PickForBlocks(id, SeedOf(id) + 1, block, points, out);
    return absl::OkStatus();
  }

  absl::StatusOr<float> ReadTensorScale(MatrixId id) const override { return TensorScaleOf(id); }

  absl::StatusOr<std::string> Sample(MatrixId id) const override {
    const Encoding stored = EncodingOf(id);
    return absl::StrCat(SeedOf(id), DTypeText(InfoOf(stored.codes).storage), stored.block.outputs,
                        heavy_tailed_.contains(id.role) ? "t(3)" : "");
  }

 private:
  // Fills `out` with one of `choices` for each `block`, the same throughout a stored block.
  template <typename Value>
  void PickForBlocks(MatrixId id, std::uint64_t seed, MatrixShape block,
                     const std::array<Value, 4>& choices, std::span<Value> out) const {
    const MatrixShape stored = EncodingOf(id).block;
    const MatrixShape grid = GridOf(ShapeOf(spec(), id.role), block);
    ForEachRun(grid.outputs, 16L * grid.inputs, [&](std::int64_t first, std::int64_t count) {
      for (std::int64_t row = first; row < first + count; ++row) {
        const std::uint64_t row_seed = Hash(seed, row * block.outputs / stored.outputs);
        for (int column = 0; column < grid.inputs; ++column) {
          out[row * grid.inputs + column] =
              choices[Hash(row_seed, column * block.inputs / stored.inputs) % choices.size()];
        }
      }
    });
  }

  // It leaves the blocks' scales between 8 and 24, and differs between a gate and its up matrix.
  float TensorScaleOf(MatrixId id) const {
    const Encoding stored = EncodingOf(id);
    if (!stored.has_tensor_scale) return 1;
    return DeviationOf(id.role) / DeviationOf(stored.codes) /
           static_cast<float>(8 + SeedOf(id) % 16);
  }

  // Of the codes that ReadCodes draws, before any scale.
  static float DeviationOf(CodeType codes) {
    switch (codes) {
      case CodeType::kE4M3:
        return 100;
      case CodeType::kE2M1:
        return 2.93F;  // With every code as likely as another.
      case CodeType::kI4:
        return 4.7F;
      case CodeType::kI8:
        return 74;
      case CodeType::kF32:
      case CodeType::kBF16:
      case CodeType::kF16:
        break;
    }
    return 1;
  }

  static std::uint64_t SeedOf(MatrixId id) {
    return Hash(Hash(Hash(1, id.layer), id.expert), static_cast<int>(id.role));
  }

  // The router's biases are small enough to leave the experts' loads nearly even.
  float DeviationOf(Role role) const {
    if (role == Role::kRouterBias) return 0.02F;
    if (role == Role::kSelectionBias) return 0.002F;
    return IsVector(role) ? 0.2F : 1 / std::sqrt(static_cast<float>(ShapeOf(spec(), role).inputs));
  }

  Encoding EncodingOf(MatrixId id) const override {
    const MatrixShape shape = ShapeOf(spec(), id.role);
    if (id.role == Role::kRouter) return {CodeTypeOf(spec().router_type), shape};
    if (!IsLarge(id.role)) return {CodeType::kF32, shape};
    return EncodingFor(IsPerExpert(id.role) ? routed_ : others_, shape);
  }

  absl::Status ReadCodes(MatrixId id, std::span<std::byte> out) const override {
    const Encoding stored = EncodingOf(id);
    if (InfoOf(stored.codes).bits < 8 || stored.codes == CodeType::kI8) {
      std::array<std::uint8_t, kLevels> every_byte = {};
      std::iota(every_byte.begin(), every_byte.end(), 0);
      Pick<std::uint8_t>(SeedOf(id), every_byte.data(), out);
      return absl::OkStatus();
    }
    if (const auto table = heavy_tailed_.find(id.role); table != heavy_tailed_.end()) {
      Pick<std::uint16_t, kFineLevels>(SeedOf(id), table->second.data(), out);
      return absl::OkStatus();
    }
    const bool factor = id.role == Role::kRouterGain || id.role == Role::kExpertScales ||
                        id.role == Role::kLatentGain || id.role == Role::kOutputGain ||
                        id.role == Role::kSumGain;
    FillNormal(SeedOf(id), stored.quantized() ? DeviationOf(stored.codes) : DeviationOf(id.role),
               InfoOf(stored.codes).storage, out, factor ? 1 : 0);
    return absl::OkStatus();
  }

  Format routed_;
  Format others_;
  // For BF16 matrices, whose size on a GPU depends on their outliers.
  std::map<Role, std::vector<std::byte>> heavy_tailed_;
};

}  // namespace

std::string PresetNames() {
  const auto append_name = [](std::string* out, const Preset& p) { out->append(p.name); };
  return absl::StrJoin(kPresets, ", ", append_name);
}

absl::StatusOr<Preset> FindPreset(const std::string& name) {
  const auto* preset = std::ranges::find(kPresets, name, &Preset::name);
  if (preset != kPresets.end()) return *preset;
  return Invalid("there is no preset '", name, "'; the presets are ", PresetNames());
}

void FillNormal(std::uint64_t seed, float deviation, DType dtype, std::span<std::byte> out,
                float mean) {
  static const std::vector<float> normal = Quantiles(kLevels, NormalShareBelow);
  const std::vector<std::byte> table = TableOf(normal, deviation, mean, dtype);
  auto* pick = &Pick<float>;
  if (SizeOf(dtype) == 2) pick = &Pick<std::uint16_t>;
  if (SizeOf(dtype) == 1) pick = &Pick<std::uint8_t>;
  pick(Hash(seed, 0), table.data(), out);
}

std::unique_ptr<WeightSource> CreateDemoWeights(const LayerSpec& spec, int num_layers,
                                                std::optional<Format> routed,
                                                std::optional<Format> others) {
  std::vector<int> layers(num_layers);
  std::iota(layers.begin(), layers.end(), 0);
  const Format format = routed.value_or(PlainFormatOf(spec));
  return std::make_unique<DemoWeights>(spec, std::move(layers), format, others.value_or(format));
}

}  // namespace expertd
