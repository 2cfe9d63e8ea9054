#include "kernels/cuda/params.h"

namespace expertd::gpu {

BatchParams ParamsFor(const LayerWeights& weights, const Workspace& workspace, const Batch& batch,
                      const Routes& routes) {
  const LayerSpec& spec = weights.spec;
  const RouterLayout router_layout(spec);
  const int tokens = batch.tokens();
  const int slots = tokens * batch.kind.top_k;
  const bool router_runs = batch.kind.given == Given::kNothing;
  const bool few_logits =
      spec.num_experts <= kFewExperts && tokens * router_layout.rows <= kFewLogits;
  const bool few = tokens <= kFewTokens && slots <= kFewSlots && (few_logits || !router_runs);
  const TileShapes& tiles = weights.gemms[Gemm::kUp].format.tile_shapes;
  const Regime regime = few ? Regime::kFew : tiles.RegimeFor(slots, spec.num_experts);
  BatchParams params = {.spec = spec,
                        .router_layout = router_layout,
                        .kind = batch.kind,
                        .held = weights.experts,
                        .tokens = tokens,
                        .regime = regime,
                        .tile_tokens = tiles[regime].cluster_tokens(),
                        .plan = workspace.plan,
                        .logits = workspace.logits,
                        .routes = routes,
                        .router = weights.router,
                        .router_bias = weights[Role::kRouterBias],
                        .selection_bias = weights[Role::kSelectionBias],
                        .expert_scales = weights[Role::kExpertScales],
                        .output_gain = weights[Role::kOutputGain]};
  if (params.polls_logits()) params.logits = workspace.plan.few_logits;
  params.spec.router.logit_scale *= weights.router_scale;
  return params;
}

}  // namespace expertd::gpu
