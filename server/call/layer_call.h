// A caller's request as plain data, whichever transport brought it. Nothing in it is checked yet.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "absl/container/inlined_vector.h"
#include "base/scattered_bytes.h"
#include "expertd/tensor.h"

namespace expertd {

struct SentTensor {
  DType dtype = DType::kBF16;
  absl::InlinedVector<std::int64_t, 2> shape;
  ScatteredBytes data;  // The transport's, which keeps it until the call has been admitted.
};

// Each field means what it does in `expertd.v1.ForwardRequest`.
struct LayerCall {
  // What the caller assumes of the server. An empty one assumes nothing.
  std::string fingerprint;
  std::string digest;
  std::string numerics;

  std::optional<int> layer;
  std::optional<SentTensor> hidden_states;
  std::optional<SentTensor> hidden_scales;
  std::optional<SentTensor> router_input;
  std::optional<SentTensor> router_logits;
  std::optional<SentTensor> topk_ids;
  std::optional<SentTensor> topk_weights;
  std::optional<DType> output_dtype;
  bool return_routing = false;
  bool routed_only = false;
  bool allow_partial = false;
  double timeout_seconds = 0;
  std::int64_t call_tokens = 0;
  std::uint64_t call_id = 0;

  // Room for the output, if the call lies in memory that the device can use, and that lasts until
  // it is answered. Its caller may be rewriting that memory.
  std::optional<std::span<std::byte>> shared_output;
};

struct CallInput {
  const char* name;
  std::optional<SentTensor> LayerCall::* tensor;
};

inline constexpr auto kCallInputs = std::to_array<CallInput>({
    {"hidden_states", &LayerCall::hidden_states},
    {"hidden_scales", &LayerCall::hidden_scales},
    {"router_input", &LayerCall::router_input},
    {"router_logits", &LayerCall::router_logits},
    {"topk_ids", &LayerCall::topk_ids},
    {"topk_weights", &LayerCall::topk_weights},
});

}  // namespace expertd
