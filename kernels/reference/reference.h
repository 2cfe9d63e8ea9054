// The definition of a layer, in FP64 with no rounding. Slow; for tests and benchmarks.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "model/weight_source.h"

namespace expertd::reference {

// One layer of a model.
struct Layer {
  const WeightSource& source;
  int number = 0;
  // Whether GEMMs on FP8 weights round their inputs as the GPU does: to BF16, and then to E4M3
  // with a scale for each 128.
  bool fp8_activations = false;

  LayerSpec spec() const { return source.OwnSpec(number); }

  // Empty if the layer lacks it.
  absl::StatusOr<std::vector<float>> Read(Role role, int expert = 0) const {
    return source.ReadValues({number, role, expert});
  }
};

struct Routes {
  int top_k = 0;                  // K
  std::vector<std::int32_t> ids;  // [T, K]
  std::vector<double> weights;    // [T, K]
  std::vector<bool> skipped;      // [T, K], or empty for none.
};

struct Choice {
  std::vector<std::int32_t> ids;  // [T, K], best first; the lowest id wins a tie.
  std::vector<double> margins;    // [T]: the least difference that decided a token's ids.
};

// The logits [T, E] for the router's input [T, H].
absl::StatusOr<std::vector<double>> Logits(const Layer& layer, std::span<const float> input);

absl::StatusOr<Choice> Choose(const Layer& layer, std::span<const double> logits);

// The routes to `ids` [T, K], weighted by their scores.
absl::StatusOr<Routes> Weigh(const Layer& layer, std::span<const double> logits,
                             std::span<const std::int32_t> ids, bool callers_ids = false);

struct Part {
  bool routed_only = false;
  std::optional<ExpertRange> experts;  // By default, all.
};

// The block's output [T, H], or with `routed_only` the routed experts' sum [T, D].
absl::StatusOr<std::vector<double>> Output(const Layer& layer, std::span<const float> x,
                                           const Routes& routes, const Part& part = {});

}  // namespace expertd::reference
