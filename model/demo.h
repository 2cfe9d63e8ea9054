// Seeded random weights, for trying the service and timing it without a checkpoint.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "model/weight_source.h"

namespace expertd {

struct Preset {
  std::string_view name;
  int num_layers = 0;
  LayerSpec spec;
  Format format = Format::kBf16;
};

inline constexpr LayerSpec kQwen3Spec = {2048, 768, 128, 8, {.renormalize = true}};

// The sizes are H, I, E and K.
inline constexpr auto kPresets = std::to_array<Preset>({
    {"small", 4, {256, 128, 16, 4, {.renormalize = true}}},
    {"qwen3-30b-a3b", 48, kQwen3Spec},
    {"qwen3-30b-a3b-fp8", 48, kQwen3Spec, Format::kFp8Block},
    {"mixtral-8x7b", 32, {4096, 14336, 8, 2, {.renormalize = true}}},
    {"deepseek-v3-fp8",
     58,
     {.hidden_size = 7168,
      .expert_width = 2048,
      .num_experts = 256,
      .top_k = 8,
      .router = {.scoring = Scoring::kSigmoid,
                 .has_selection_bias = true,
                 .groups = 8,
                 .kept_groups = 4,
                 .group_score = GroupScore::kTopTwoSum,
                 .renormalize = true,
                 .epsilon = 1e-20F,
                 .scale = 2.5F},
      .shared_width = 2048},
     Format::kFp8Block},
    {"gpt-oss-120b-mxfp4",
     36,
     {.hidden_size = 2880,
      .expert_width = 2880,
      .num_experts = 128,
      .top_k = 4,
      .router = {.has_bias = true, .renormalize = true},
      .activation = kClampedSwiglu,
      .has_biases = true},
     Format::kMxfp4},
});

// With commas between.
std::string PresetNames();

// Fails with the list of presets.
absl::StatusOr<Preset> FindPreset(const std::string& name);

// Fills `out` with the start of an endless sequence of normal values that depends only on `seed`.
void FillNormal(std::uint64_t seed, float deviation, DType dtype, std::span<std::byte> out,
                float mean = 0);

// Layers 0 to num_layers - 1. Each matrix about keeps its input's variance; large BF16 ones follow
// Student's t(3), whose tails are heavier than trained weights'. `spec` must be valid, with sizes
// that suit the formats, and for a quantised format compute in BF16. The routed experts are plain
// by default. Shared experts and projections have their format, unless `others` gives one.
std::unique_ptr<WeightSource> CreateDemoWeights(const LayerSpec& spec, int num_layers,
                                                std::optional<Format> routed = std::nullopt,
                                                std::optional<Format> others = std::nullopt);

}  // namespace expertd
