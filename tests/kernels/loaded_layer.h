// Layer 0 of a model on a backend, called with plain vectors.
#pragma once

#include <algorithm>
#include <array>
#include <iterator>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kernels/reference/compare.h"
#include "tests/support/devices.h"
#include "tests/support/matchers.h"

namespace expertd {

// What a caller brings beside x, and how the batch is cut. By default it is one F32 segment.
struct Form {
  std::vector<float> logits;
  int top_k = 0;  // Of `ids`.
  std::vector<std::int32_t> ids;
  std::vector<float> weights;
  bool routed_only = false;
  int tokens_per_segment = BatchBudget::kMaxTokens;
  // Segment s has the types at s modulo the size. FP8 gets scales that are powers of two.
  std::vector<DType> input_types = {DType::kF32};
  std::vector<DType> output_types = {DType::kF32};
};

// A router with an input of its own gets -x / 2.
class LoadedLayer {
 public:
  struct Result {
    std::vector<float> output;
    std::vector<std::int32_t> ids;
    std::vector<float> weights;
  };

  LoadedLayer(std::unique_ptr<Backend> backend, std::unique_ptr<WeightSource> source,
              int max_tokens, std::optional<ExpertRange> experts = std::nullopt,
              bool squeezes = true);
  LoadedLayer(std::unique_ptr<Backend> backend, const LayerSpec& spec, int max_tokens,
              std::optional<Format> format = std::nullopt);

  const LayerSpec& spec() const { return source_->spec(); }
  const Footprint& footprint() const { return backend_->footprint(); }

  Result Run(std::span<const float> x, const Form& form = {});

  // Runs x, and holds the routes and the output to the reference. With `same_rounding`, that
  // quantises activations wherever the backend does.
  absl::Status Check(std::span<const float> x, const Form& form = {}, bool same_rounding = false);

 private:
  struct Buffer {
    HostMemory memory = {nullptr, nullptr};
    std::int64_t bytes = 0;
  };

  BatchKind KindOf(const Form& form) const;
  Segment NewSegment(const BatchKind& kind, int tokens, int width);

  std::unique_ptr<Backend> backend_;
  std::unique_ptr<WeightSource> source_;
  std::optional<ExpertRange> experts_;
  std::array<Buffer, 7> buffers_;  // For Segment::all_rows.
};

// A layer whose sizes are multiples of no tile.
inline constexpr LayerSpec kRaggedSpec = {
    .hidden_size = 328, .expert_width = 136, .num_experts = 12, .top_k = 3};

// One whose sizes suit every format, and are not multiples of 128.
inline constexpr LayerSpec kBlockedSpec = {
    .hidden_size = 416, .expert_width = 160, .num_experts = 12, .top_k = 3};

// Those that a BF16 layer can hold.
inline std::vector<Format> Bf16LayerFormats() {
  std::vector<Format> formats = {Format::kBf16};
  std::ranges::copy_if(kFormats, std::back_inserter(formats), IsQuantized);
  return formats;
}

}  // namespace expertd
