#include "kernels/cuda/memory.h"

#include <algorithm>

#include "kernels/cuda/tiles.h"

namespace expertd::gpu {

DeviceLayer::DeviceLayer(const Residency& residency, int layer, Arena& arena)
    : router(arena.Take(RouterShape(residency.spec).bytes())) {
  for (int number = static_cast<int>(Role::kRouterBias); number < kNumRoles; ++number) {
    parameters.at(number) =
        arena.Take<float>(ShapeOf(residency.spec, static_cast<Role>(number)).elements());
  }
  for (const Gemm product : kGemms) {
    shapes[product] = {SpecOf(residency.spec, product), residency.layers.at(layer)[product],
                       residency.squeezes && residency.spec.compute_type == DType::kBF16};
    matrices[product] = arena.Take<HeldMatrix>(residency.CountOf(product));
  }
}

Scratch::Scratch(const Residency& residency, Arena& arena) {
  const LayerSpec& spec = residency.spec;
  const std::int64_t tokens = residency.budget.tokens;
  const std::int64_t slots = residency.budget.slots;
  const bool fp8 = std::ranges::any_of(residency.layers, [](const auto& layer) {
    return std::ranges::any_of(layer.second, HasFp8Activations);
  });
  const bool f16 = spec.compute_type == DType::kF16;
  const auto take = [&](std::int64_t rows, int width, DType dtype) {
    return Matrix{arena.Take(rows * StrideOf(width) * SizeOf(dtype)), width, dtype};
  };
  const auto matrix = [&](std::int64_t rows, int width) {
    return take(rows, width, f16 ? DType::kF32 : DType::kBF16);
  };
  const auto input = [&](std::int64_t rows, int width) {
    Matrix taken = take(rows, width, spec.compute_type);
    taken.row_scales = arena.Take<float>(f16 && width > 0 ? rows : 0);
    return taken;
  };
  const auto operand = [&](std::int64_t rows, int width, bool both_at_once) {
    const Matrix plain = matrix(rows, width);
    if (f16) return Operand{plain, input(rows, width)};
    const std::int64_t codes = fp8 ? rows * StrideOf(width) : 0;
    return Operand{plain,
                   {both_at_once ? arena.Take(codes) : plain.data, width, DType::kF8E4M3,
                    arena.Take<float>(codes / kFp8Group)}};
  };
  if (f16) {
    x.plain = x.quantized = input(tokens, spec.hidden_size);
  } else {
    x = operand(tokens, spec.hidden_size, true);
  }
  r = input(tokens, spec.router.separate_input ? spec.hidden_size : 0);
  inverse_rms = arena.Take<float>(spec.router.input_norm.enabled ? tokens : 0);
  logits = arena.Take<float>(tokens * RouterShape(spec).rows);
  v = operand(tokens, spec.latent_size, true);
  h = operand(slots, spec.expert_width, false);
  y = matrix(slots, spec.routed_size());
  projected = matrix(tokens, spec.latent_size > 0 ? spec.hidden_size : 0);
  shared_h = operand(tokens, spec.shared_width, false);
  shared_y = matrix(tokens, spec.shared_width > 0 ? spec.hidden_size : 0);
  gates = arena.Take<float>(spec.shared_gated ? tokens : 0);

  const std::int64_t most_tiles = slots / kFewTokens + spec.num_experts;
  plan = {.weights = arena.Take<float>(slots),
          .placements = arena.Take<int2>(slots),
          .row_of_slot = arena.Take<int>(slots),
          .token_of_row = arena.Take<int>(slots),
          .weight_of_row = arena.Take<float>(spec.weight_on_input ? slots : 0),
          .tiles = arena.Take<ExpertRows>(most_tiles),
          .num_tiles = arena.Take<int>(1),
          .routed_progress = arena.Take<int>(most_tiles),
          .shared_progress = arena.Take<int>(CeilDiv(tokens, kFewTokens)),
          .slots_of_expert = arena.Take<int>(std::int64_t{spec.num_experts} * kCounterStride),
          .next_tickets = arena.Take<int>(std::int64_t{kMostProductLaunches} * kCounterStride),
          .few_logits = arena.Take<float>(kFewLogits)};
}

}  // namespace expertd::gpu
