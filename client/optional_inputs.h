// The tensors that a call may bring beside its hidden states.
#pragma once

#include <array>

#include "expertd/client.h"

namespace expertd {

struct OptionalInput {
  const char* name;  // In a ForwardRequest, and in a file for expertctl.
  std::optional<TensorView> ForwardCall::* tensor;
};

inline constexpr auto kOptionalInputs = std::to_array<OptionalInput>({
    {"hidden_scales", &ForwardCall::hidden_scales},
    {"router_input", &ForwardCall::router_input},
    {"router_logits", &ForwardCall::router_logits},
    {"topk_ids", &ForwardCall::topk_ids},
    {"topk_weights", &ForwardCall::topk_weights},
});

}  // namespace expertd
