#include "client/expertctl/load_inputs.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "absl/strings/str_cat.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

std::int64_t Fp8Groups(std::int64_t width) { return (width + 127) / 128; }

}  // namespace

LoadInputs::LoadInputs(const ModelInfo& model, DType dtype, int most_tokens, bool shared)
    : width_(model.hidden_size), dtype_(dtype) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::vector<float> values(kDistinctRows * width_);
  std::ranges::generate(values, [&] { return normal(random); });
  const int copies = 2 + most_tokens / kDistinctRows;
  const auto repeated = [&](DType type) {
    const std::size_t once = values.size() * SizeOf(type);
    LoadBuffer buffer(copies * once, shared);
    const std::span rows = buffer.bytes();
    Convert(DType::kF32, values.data(), type, rows.data(), std::ssize(values));
    for (int copy = 1; copy < copies; ++copy) std::copy_n(rows.data(), once, &rows[copy * once]);
    return buffer;
  };
  rows_ = repeated(dtype);
  if (model.needs_router_input) router_rows_ = repeated(output_dtype());
  if (dtype == DType::kF8E4M3) scales_.assign(Fp8Groups(width_) * copies * kDistinctRows, 1);
}

ForwardCall LoadInputs::CallOf(const Pick& pick, std::span<std::byte> output) const {
  const auto run = [&](std::span<const std::byte> rows, DType type, std::int64_t width) {
    const std::int64_t bytes = width * SizeOf(type);
    return TensorView{
        type, {pick.tokens, width}, rows.subspan(pick.first_row * bytes, pick.tokens * bytes)};
  };
  ForwardCall call = {.layer = pick.layer,
                      .hidden_states = run(rows_.bytes(), dtype_, width_),
                      .output = {output_dtype(), {pick.tokens, width_}, output}};
  if (const std::span rows = router_rows_.bytes(); !rows.empty()) {
    call.router_input = run(rows, output_dtype(), width_);
  }
  if (!scales_.empty()) {
    call.hidden_scales = run(std::as_bytes(std::span(scales_)), DType::kF32, Fp8Groups(width_));
  }
  return call;
}

Status LoadInputs::Learn(const Client& client, int layer) {
  std::vector<std::byte>& output = learnt_[layer];
  output.resize(OutputBytes(kDistinctRows));
  return client.Forward(CallOf({.layer = layer, .tokens = kDistinctRows}, output));
}

Status LoadInputs::Check(const Pick& pick, std::span<const std::byte> output) const {
  const auto learnt = learnt_.find(pick.layer);
  for (int token = 0; learnt != learnt_.end() && token < pick.tokens; ++token) {
    const std::byte* expected =
        &learnt->second[OutputBytes((pick.first_row + token) % kDistinctRows)];
    if (std::memcmp(&output[OutputBytes(token)], expected, OutputBytes(1)) == 0) continue;
    return {StatusCode::kDataLoss,
            absl::StrCat("token ", token, " changed its bits on layer ", pick.layer)};
  }
  return {};
}

}  // namespace expertd
