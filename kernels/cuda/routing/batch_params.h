// The argument that most kernels take: a batch, its layer and its routing.
#pragma once

#include <cstddef>

#include "kernels/batch.h"
#include "kernels/cuda/common/tile_shape.h"
#include "kernels/cuda/routing/plan.h"
#include "kernels/cuda/routing/router_layout.h"

namespace expertd::gpu {

// A pointer to something that the layer lacks is null.
struct BatchParams {
  // Whether the GEMM kernel chooses the routes too, with no top-k kernel ahead of it.
  constexpr bool polls_logits() const {
    return regime == Regime::kFew && kind.given == Given::kNothing;
  }

  LayerSpec spec;
  RouterLayout router_layout;
  BatchKind kind;
  ExpertRange held;
  int tokens = 0;
  Regime regime = Regime::kNarrow;  // Of the routed experts.
  int tile_tokens = 0;              // The most rows in one of their token tiles.
  Plan plan;
  float* logits = nullptr;  // [T, router_layout.rows]
  Routes routes;
  const std::byte* router = nullptr;
  const float* router_bias = nullptr;
  const float* selection_bias = nullptr;
  const float* expert_scales = nullptr;
  const float* output_gain = nullptr;
};

}  // namespace expertd::gpu
