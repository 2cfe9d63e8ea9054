#include "tests/kernels/loaded_layer.h"

#include <algorithm>
#include <cmath>

#include "base/status.h"

namespace expertd {
namespace {

std::vector<float> RouterInput(const LayerSpec& spec, std::span<const float> x) {
  std::vector<float> r(x.begin(), x.end());
  if (!spec.router.separate_input) return r;
  for (float& value : r) value *= -0.5F;
  return r;
}

void WriteInput(std::span<const float> x, Segment& segment) {
  const int width = segment.input.width;
  if (segment.input.dtype != DType::kF8E4M3) segment.input_scales = {};
  std::vector<float> values(x.begin(), x.end());
  for (int i = 0; i < std::ssize(x) && segment.input_scales; ++i) {
    const int group = i % width / kFp8Group;
    const float scale = std::ldexp(1.0F, -4 - (i / width + group) % 3);
    segment.input_scales.Row<float>(i / width)[group] = scale;
    values[i] /= scale;
  }
  Convert(DType::kF32, values.data(), segment.input.dtype, segment.input.data, std::ssize(x));
}

}  // namespace

LoadedLayer::LoadedLayer(std::unique_ptr<Backend> backend, std::unique_ptr<WeightSource> source,
                         int max_tokens, std::optional<ExpertRange> experts, bool squeezes)
    : backend_(std::move(backend)), source_(std::move(source)), experts_(experts) {
  EXPECT_THAT(Validate(spec()), IsOk());
  Residency residency(*source_, source_->layers(), max_tokens, experts);
  residency.squeezes = squeezes;
  EXPECT_THAT(backend_->Load(*source_, residency, nullptr), IsOk());
}

LoadedLayer::LoadedLayer(std::unique_ptr<Backend> backend, const LayerSpec& spec, int max_tokens,
                         std::optional<Format> format)
    : LoadedLayer(std::move(backend), CreateDemoWeights(spec, 1, format), max_tokens) {}

BatchKind LoadedLayer::KindOf(const Form& form) const {
  const Given with_ids = form.logits.empty() ? Given::kIdsAndWeights : Given::kLogitsAndIds;
  const Given without = form.logits.empty() ? Given::kNothing : Given::kLogits;
  return {.given = form.ids.empty() ? without : with_ids,
          .top_k = form.ids.empty() ? spec().top_k : form.top_k,
          .routed_only = form.routed_only};
}

// Its buffers have their exact sizes, so that a sanitizer sees any overrun, and hold NaN or -1.
Segment LoadedLayer::NewSegment(const BatchKind& kind, int tokens, int width) {
  const auto floats = [](int count) { return Rows{.dtype = DType::kF32, .width = count}; };
  const bool separate = spec().router.separate_input && kind.given == Given::kNothing;
  Segment segment = {.tokens = tokens,
                     .input = floats(width),
                     .input_scales = floats(CeilDiv(width, kFp8Group)),
                     .router_input = floats(separate ? width : 0),
                     .logits = floats(kind.has_logits() ? spec().num_experts : 0),
                     .output = floats(width),
                     .ids = {.dtype = DType::kI32, .width = kind.top_k},
                     .weights = floats(kind.top_k)};
  for (int i = 0; Rows* rows : segment.all_rows()) {
    Buffer& buffer = buffers_.at(i++);
    const std::int64_t bytes = rows->BytesOf(tokens);
    if (bytes == 0) continue;
    if (buffer.bytes != bytes) buffer = {backend_->AllocateHost(bytes).value(), bytes};
    rows->data = buffer.memory.get();
    std::fill_n(rows->data, bytes, std::byte{0xFF});
  }
  return segment;
}

LoadedLayer::Result LoadedLayer::Run(std::span<const float> x, const Form& form) {
  Batch batch = {.kind = KindOf(form)};
  const int width = form.routed_only ? spec().routed_size() : spec().hidden_size;
  const int tokens = static_cast<int>(x.size() / width);
  const Segment whole = NewSegment(batch.kind, tokens, width);
  if (whole.router_input) {
    std::ranges::copy(RouterInput(spec(), x), whole.router_input.Row<float>(0));
  }
  std::ranges::copy(form.logits, whole.logits.Row<float>(0));
  std::ranges::copy(form.ids, whole.ids.Row<std::int32_t>(0));
  std::ranges::copy(form.weights, whole.weights.Row<float>(0));
  for (int t = 0, s = 0; t < tokens; t += form.tokens_per_segment, ++s) {
    Segment& segment =
        batch.segments.emplace_back(whole.Slice(t, std::min(form.tokens_per_segment, tokens - t)));
    segment.input.dtype = form.input_types[s % form.input_types.size()];
    segment.output.dtype = form.output_types[s % form.output_types.size()];
    WriteInput(RowsOf(x, width, t, segment.tokens), segment);
  }
  EXPECT_THAT(backend_->Run(batch), IsOk());

  Result result = {std::vector<float>(x.size()),
                   {whole.ids.Row<std::int32_t>(0), whole.ids.Row<std::int32_t>(tokens)},
                   {whole.weights.Row<float>(0), whole.weights.Row<float>(tokens)}};
  for (const Segment& segment : batch.segments) {
    Convert(segment.output.dtype, segment.output.data, DType::kF32,
            &result.output[(segment.output.data - whole.output.data) / sizeof(float)],
            std::int64_t{segment.tokens} * width);
  }
  return result;
}

absl::Status LoadedLayer::Check(std::span<const float> x, const Form& form, bool same_rounding) {
  const bool on_gpu = backend_->device().starts_with("cuda");
  const reference::Layer layer = {*source_, 0, on_gpu && same_rounding};
  const Result result = Run(x, form);
  reference::Routes routes = {form.top_k, form.ids, {form.weights.begin(), form.weights.end()}};
  if (const BatchKind kind = KindOf(form); kind.given != Given::kIdsAndWeights) {
    const std::vector<double> logits =
        kind.has_logits() ? std::vector<double>(form.logits.begin(), form.logits.end())
                          : reference::Logits(layer, RouterInput(spec(), x)).value();
    EXPERTD_ASSIGN_OR_RETURN(routes, kind.has_ids()
                                         ? reference::Weigh(layer, logits, form.ids, true)
                                         : reference::FollowChoice(layer, logits, result.ids));
    EXPERTD_RETURN_IF_ERROR(
        About("weights",
              reference::CompareRows(result.weights, routes.weights, kind.top_k, 1e-3).status()));
  }
  return reference::CompareRows(
             result.output,
             reference::Output(layer, x, routes, {form.routed_only, experts_}).value(),
             form.routed_only ? spec().routed_size() : spec().hidden_size,
             reference::ToleranceFor(layer, on_gpu))
      .status();
}

}  // namespace expertd
