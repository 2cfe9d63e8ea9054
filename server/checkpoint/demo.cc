#include "server/checkpoint/demo.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

// Presets have tens of billions of weights, so each is a table entry picked by 12 bits of a hash.
constexpr int kLevels = 1 << 12;
constexpr int kPicksPerHash = 4;

// SplitMix64's output function.
std::uint64_t Hash(std::uint64_t seed, std::uint64_t counter) {
  std::uint64_t z = seed + counter * 0x9E3779B97F4A7C15U;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9U;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBU;
  return z ^ (z >> 31);
}

// The standard normal distribution's quantiles, by bisection.
std::array<float, kLevels> NormalLevels() {
  std::array<float, kLevels> levels = {};
  for (int i = 0; i < kLevels; ++i) {
    double x = 0;
    for (int halvings = 0; halvings < 30; ++halvings) {
      const bool below = std::erfc(-x / std::numbers::sqrt2) / 2 < (i + 0.5) / kLevels;
      x += std::ldexp(below ? 4.0 : -4.0, -halvings);
    }
    levels[i] = static_cast<float>(x);
  }
  return levels;
}

template <typename Element>
void Fill(std::uint64_t seed, float deviation, DType dtype, std::span<std::byte> out,
          std::int64_t first) {
  static const std::array<float, kLevels> standard = NormalLevels();
  std::array<float, kLevels> scaled;
  std::ranges::transform(standard, scaled.begin(), [&](float x) { return x * deviation; });
  std::array<Element, kLevels> table;
  Convert(DType::kF32, scaled.data(), dtype, table.data(), kLevels);

  std::size_t skip = first % kPicksPerHash * sizeof(Element);
  for (std::uint64_t counter = first / kPicksPerHash; !out.empty(); ++counter, skip = 0) {
    const std::uint64_t bits = Hash(seed, counter);
    std::array<Element, kPicksPerHash> picks;
    for (int i = 0; i < kPicksPerHash; ++i) picks[i] = table[(bits >> (16 * i)) % kLevels];
    const std::size_t bytes = std::min(out.size(), sizeof picks - skip);
    if (bytes == sizeof picks) {
      std::memcpy(out.data(), picks.data(), sizeof picks);  // A fixed size compiles to one store.
    } else {
      std::ranges::copy(std::as_bytes(std::span(picks)).subspan(skip, bytes), out.begin());
    }
    out = out.subspan(bytes);
  }
}

class DemoWeights final : public WeightSource {
 public:
  DemoWeights(const LayerSpec& spec, std::vector<int> layers)
      : WeightSource(spec, std::move(layers)) {}

 private:
  DType StoredType(MatrixId id) const override {
    return id.role == Role::kRouter ? spec().router_type : spec().compute_type;
  }

  absl::Status ReadStored(MatrixId id, std::int64_t first,
                          std::span<std::byte> out) const override {
    const std::uint64_t seed = Hash(Hash(Hash(1, id.layer), id.expert), static_cast<int>(id.role));
    const float deviation = 1 / std::sqrt(static_cast<float>(ShapeOf(spec(), id.role).inputs));
    FillNormal(seed, deviation, StoredType(id), out, first);
    return absl::OkStatus();
  }
};

}  // namespace

absl::StatusOr<Preset> FindPreset(const std::string& name) {
  const auto* preset = std::ranges::find(kPresets, name, &Preset::name);
  if (preset != kPresets.end()) return *preset;
  const auto append_name = [](std::string* out, const Preset& p) { out->append(p.name); };
  return Invalid("there is no preset '", name, "'; the presets are ",
                 absl::StrJoin(kPresets, ", ", append_name));
}

void FillNormal(std::uint64_t seed, float deviation, DType dtype, std::span<std::byte> out,
                std::int64_t first) {
  const auto fill = dtype == DType::kF32 ? Fill<float> : Fill<std::uint16_t>;
  fill(Hash(seed, 0), deviation, dtype, out, first);
}

std::unique_ptr<WeightSource> CreateDemoWeights(const LayerSpec& spec, int num_layers) {
  std::vector<int> layers(num_layers);
  std::iota(layers.begin(), layers.end(), 0);
  return std::make_unique<DemoWeights>(spec, std::move(layers));
}

}  // namespace expertd
