#include "kernels/cuda/workspace.h"

#include <algorithm>

#include "kernels/cuda/common/tile_shape.h"
#include "kernels/cuda/routing/router_layout.h"

namespace expertd::gpu {
namespace {

// Takes matrices from an arena, in the types that a Residency's GEMMs need.
class MatrixArena {
 public:
  MatrixArena(const Residency& residency, Arena& arena)
      : spec_(residency.spec),
        fp8_(std::ranges::any_of(residency.layers,
                                 [](const auto& layer) {
                                   return std::ranges::any_of(layer.second, HasFp8Activations);
                                 })),
        arena_(arena) {}

  Matrix Output(std::int64_t rows, int width) {
    return Take(rows, width, spec_.intermediate_type());
  }

  // In the compute type.
  Matrix Input(std::int64_t rows, int width) {
    Matrix matrix = Take(rows, width, spec_.compute_type);
    matrix.row_scales = arena_.Take<float>(f16() && width > 0 ? rows : 0);
    return matrix;
  }

  // An up GEMM writes either BF16 or E4M3, so for `one_form_at_a_time` the two share their memory.
  Operand Both(std::int64_t rows, int width, bool one_form_at_a_time) {
    const Matrix plain = Output(rows, width);
    if (f16()) return {plain, Input(rows, width)};
    const std::int64_t codes = fp8_ ? rows * StrideOf(width) : 0;
    return {plain,
            {.data = one_form_at_a_time ? plain.data : arena_.Take(codes),
             .width = width,
             .dtype = DType::kF8E4M3,
             .group_scales = arena_.Take<float>(codes / kFp8Group)}};
  }

  Operand HiddenStates(std::int64_t rows) {
    if (!f16()) return Both(rows, spec_.hidden_size, /*one_form_at_a_time=*/false);
    const Matrix scaled = Input(rows, spec_.hidden_size);
    return {scaled, scaled};
  }

 private:
  bool f16() const { return spec_.compute_type == DType::kF16; }

  Matrix Take(std::int64_t rows, int width, DType dtype) {
    return {arena_.Take(rows * StrideOf(width) * SizeOf(dtype)), width, dtype};
  }

  const LayerSpec& spec_;
  bool fp8_;
  Arena& arena_;
};

}  // namespace

Workspace::Workspace(const Residency& residency, int device_sm_count, Arena& arena)
    : sm_count(device_sm_count) {
  const LayerSpec& spec = residency.spec;
  const std::int64_t tokens = residency.budget.tokens;
  const std::int64_t slots = residency.budget.slots;
  MatrixArena matrices(residency, arena);
  x = matrices.HiddenStates(tokens);
  r = matrices.Input(tokens, spec.router.separate_input ? spec.hidden_size : 0);
  inverse_rms = arena.Take<float>(spec.router.input_norm.enabled ? tokens : 0);
  logits = arena.Take<float>(tokens * RouterLayout(spec).rows);
  v = matrices.Both(tokens, spec.latent_size, /*one_form_at_a_time=*/false);
  h = matrices.Both(slots, spec.expert_width, /*one_form_at_a_time=*/true);
  y = matrices.Output(slots, spec.routed_size());
  projected = matrices.Output(tokens, spec.latent_size > 0 ? spec.hidden_size : 0);
  shared_h = matrices.Both(tokens, spec.shared_width, /*one_form_at_a_time=*/true);
  shared_y = matrices.Output(tokens, spec.shared_width > 0 ? spec.hidden_size : 0);
  gates = arena.Take<float>(spec.shared_gated ? tokens : 0);

  const std::int64_t most_tiles = slots / kFewTokens + spec.num_experts;
  plan = {.weights = arena.Take<float>(slots),
          .placements = arena.Take<int2>(slots),
          .row_of_slot = arena.Take<int>(slots),
          .token_of_row = arena.Take<int>(slots),
          .weight_of_row = arena.Take<float>(spec.weight_on_input ? slots : 0),
          .token_tiles = arena.Take<ExpertRows>(most_tiles),
          .num_tiles = arena.Take<int>(1),
          .routed_progress = arena.Take<int>(most_tiles),
          .shared_progress = arena.Take<int>(CeilDiv(tokens, kFewTokens)),
          .slots_of_expert = arena.Take<int>(std::int64_t{spec.num_experts} * kCounterStride),
          .work_counters = arena.Take<int>(std::int64_t{kMaxGemmLaunches} * kCounterStride),
          .few_logits = arena.Take<float>(kFewLogits)};
}

}  // namespace expertd::gpu
