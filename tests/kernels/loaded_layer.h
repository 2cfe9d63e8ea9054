// Layer 0 of a model on a backend, called with plain vectors.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "kernels/reference/compare.h"
#include "kernels/reference/reference.h"
#include "tests/support/devices.h"
#include "tests/support/matchers.h"

namespace expertd {

class LoadedLayer {
 public:
  struct Result {
    std::vector<float> output;
    std::vector<std::int32_t> ids;
    std::vector<float> weights;
  };

  // How a batch is presented. By default it is one F32 segment that the router routes.
  struct Form {
    const reference::Routes* routes = nullptr;
    int tokens_per_segment = BatchBudget::kMaxTokens;
    // Segment s has the types at s modulo the size.
    std::vector<DType> input_types = {DType::kF32};
    std::vector<DType> output_types = {DType::kF32};
  };

  LoadedLayer(std::unique_ptr<Backend> backend, std::unique_ptr<WeightSource> source,
              int max_tokens)
      : backend_(std::move(backend)), source_(std::move(source)) {
    EXPECT_THAT(
        backend_->Load(*source_, source_->layers(), BatchBudget::For(spec(), max_tokens), nullptr),
        IsOk());
  }

  LoadedLayer(std::unique_ptr<Backend> backend, const LayerSpec& spec, int max_tokens)
      : LoadedLayer(std::move(backend), CreateDemoWeights(spec, 1), max_tokens) {}

  const LayerSpec& spec() const { return source_->spec(); }
  const WeightSource& source() const { return *source_; }

  Result Run(std::span<const float> x) { return Run(x, Form()); }

  Result Run(std::span<const float> x, const Form& form) {
    const std::int64_t hidden = spec().hidden_size;
    const int tokens = static_cast<int>(std::ssize(x) / hidden);
    const int top_k = form.routes != nullptr ? form.routes->top_k : spec().top_k;
    const std::int64_t slots = std::int64_t{tokens} * top_k;
    auto* input = Poisoned<std::byte>(input_, std::ssize(x) * 4);
    auto* output = Poisoned<std::byte>(output_, std::ssize(x) * 4);
    auto* ids = Poisoned<std::int32_t>(ids_, slots);
    auto* weights = Poisoned<float>(weights_, slots);
    if (form.routes != nullptr) {
      std::ranges::copy(form.routes->ids, ids);
      std::ranges::copy(form.routes->weights, weights);
    }

    Batch batch = {.kind = {.caller_routes = form.routes != nullptr, .top_k = top_k}};
    for (std::int64_t t = 0, s = 0; t < tokens; t += form.tokens_per_segment, ++s) {
      const Segment& segment = batch.segments.emplace_back(
          Segment{.tokens = std::min(form.tokens_per_segment, static_cast<int>(tokens - t)),
                  .input_type = form.input_types[s % form.input_types.size()],
                  .input = input + t * hidden * 4,
                  .output_type = form.output_types[s % form.output_types.size()],
                  .output = output + t * hidden * 4,
                  .ids = ids + t * top_k,
                  .weights = weights + t * top_k});
      Convert(DType::kF32, &x[t * hidden], segment.input_type, input + t * hidden * 4,
              segment.tokens * hidden);
    }
    EXPECT_THAT(backend_->Run(batch), IsOk());

    Result result = {std::vector<float>(x.size()), {ids, ids + slots}, {weights, weights + slots}};
    for (const Segment& segment : batch.segments) {
      Convert(segment.output_type, segment.output, DType::kF32,
              &result.output[(segment.output - output) / 4], segment.tokens * hidden);
    }
    return result;
  }

  // Runs x, and holds the routes and the output to the reference.
  absl::Status Check(std::span<const float> x) {
    const Result result = Run(x);
    return reference::CompareLayer(*source_, 0, x, result.ids, result.output).status();
  }

  absl::Status Check(std::span<const float> x, const reference::Routes& routes) {
    return reference::CompareRows(Run(x, {.routes = &routes}).output,
                                  reference::Experts(*source_, 0, x, routes).value(),
                                  spec().hidden_size)
        .status();
  }

 private:
  struct Buffer {
    HostMemory memory = {nullptr, nullptr};
    std::int64_t bytes = 0;
  };

  // Exactly `count` elements, so that a sanitizer sees any overrun, and all NaN or -1.
  template <typename Element>
  Element* Poisoned(Buffer& buffer, std::int64_t count) {
    const std::int64_t bytes = count * std::int64_t{sizeof(Element)};
    if (buffer.bytes != bytes) buffer = {backend_->AllocateHost(bytes).value(), bytes};
    std::fill_n(buffer.memory.get(), bytes, std::byte{0xFF});
    return reinterpret_cast<Element*>(buffer.memory.get());
  }

  std::unique_ptr<Backend> backend_;
  std::unique_ptr<WeightSource> source_;
  Buffer input_;
  Buffer output_;
  Buffer ids_;
  Buffer weights_;
};

// A layer whose sizes are multiples of no tile.
inline constexpr LayerSpec kRaggedSpec = {
    .hidden_size = 328, .expert_width = 136, .num_experts = 12, .top_k = 3};

}  // namespace expertd
