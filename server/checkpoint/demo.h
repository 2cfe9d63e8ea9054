// Seeded random weights, for trying the service and timing it without a checkpoint.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "kernels/weight_source.h"

namespace expertd {

struct Preset {
  std::string_view name;
  int num_layers = 0;
  LayerSpec spec;
};

inline constexpr std::array<Preset, 3> kPresets = {{
    {"small",
     4,
     {.hidden_size = 256, .expert_width = 128, .num_experts = 16, .top_k = 4, .renormalize = true}},
    {"qwen3-30b-a3b",
     48,
     {.hidden_size = 2048,
      .expert_width = 768,
      .num_experts = 128,
      .top_k = 8,
      .renormalize = true}},
    {"mixtral-8x7b",
     32,
     {.hidden_size = 4096,
      .expert_width = 14336,
      .num_experts = 8,
      .top_k = 2,
      .renormalize = true}},
}};

// Fails with the list of presets.
absl::StatusOr<Preset> FindPreset(const std::string& name);

// Fills `out` with elements `first` onwards of an endless sequence, normal with mean zero, that
// depends only on `seed`.
void FillNormal(std::uint64_t seed, float deviation, DType dtype, std::span<std::byte> out,
                std::int64_t first = 0);

// Layers 0 to num_layers - 1. Each matrix keeps its input's variance. `spec` must be valid.
std::unique_ptr<WeightSource> CreateDemoWeights(const LayerSpec& spec, int num_layers);

}  // namespace expertd
