// Seeded random layers, formats, requests and batch sizes: each backend must match the reference,
// and give a token the same bits in any batch.
#include "model/checkpoint/options.h"
#include "tests/kernels/loaded_layer.h"
#include "tests/support/dice.h"

namespace expertd {
namespace {

Norm DrawNorm(Dice& dice) {
  if (!dice.OneIn(3)) return {};
  const bool gain = dice.OneIn(2);
  return {true, dice.Fraction() / 10, gain, gain && dice.OneIn(2) ? 1.0F : 0.0F};
}

void DrawRouter(Dice& dice, LayerSpec& spec) {
  RouterSpec& router = spec.router;
  router = {.separate_input = dice.OneIn(4),
            .input_norm = DrawNorm(dice),
            .logit_scale = dice.OneIn(3) ? dice.Fraction() : 1,
            .has_bias = dice.OneIn(3),
            .scoring = static_cast<Scoring>(dice.From(0, 2)),
            .has_selection_bias = dice.OneIn(2),
            .groups = dice.OneIn(2) ? dice.From(2, 6) : 1,
            .group_score = static_cast<GroupScore>(dice.From(0, 1)),
            .epsilon = dice.OneIn(3) ? dice.Fraction() : 0,
            .scale = dice.OneIn(2) ? 1 + dice.Fraction() : 1,
            .has_expert_scales = dice.OneIn(3),
            .skip_nonpositive = dice.OneIn(2)};
  // Given scores can be negative, and their sum then near zero.
  router.renormalize = router.scoring != Scoring::kGiven && dice.OneIn(2);
  router.kept_groups = dice.From(1, router.groups);
  const int group_size = router.groups > 1 ? dice.From(2, 9) : dice.From(1, 40);
  spec.num_experts = router.groups * group_size;
  spec.top_k =
      dice.From(1, std::min(router.kept_groups * group_size, dice.OneIn(8) ? kMaxTopK : 4));
}

// Quantisation errors average out only over enough values, so quantised layers are not tiny.
LayerSpec DrawSpec(Dice& dice, bool quantized) {
  // Only BF16 matrices of whole k-tiles are squeezed.
  const int unit = dice.From(0, 1) == 0 ? 1 : 64;
  const auto size = [&] {
    return quantized ? 32 * dice.From(7, 18) : RoundUp(dice.From(48, 500), unit);
  };
  LayerSpec spec = {.hidden_size = size(), .expert_width = size()};
  DrawRouter(dice, spec);
  spec.activation = {static_cast<Function>(dice.From(0, static_cast<int>(Function::kCappedSilu))),
                     !dice.OneIn(3)};
  if (spec.activation.clamps()) {
    spec.activation = {spec.activation.function, true, 1 + dice.Fraction(), 1 + dice.Fraction(),
                       dice.Fraction()};
  }
  spec.has_biases = dice.OneIn(3);
  spec.weight_on_input = dice.OneIn(5);
  if (dice.OneIn(3)) {
    spec.latent_size = size();
    spec.latent_norm = DrawNorm(dice);
  }
  spec.output_norm = DrawNorm(dice);
  spec.gain_before_output_norm = dice.OneIn(2);
  if (dice.OneIn(2)) {
    spec.shared_width = size();
    spec.shared_gated = dice.OneIn(2);
  }
  spec.compute_type = !quantized && dice.OneIn(2) ? DType::kF16 : DType::kBF16;
  spec.router_type = dice.OneIn(3) ? DType::kF32 : spec.compute_type;
  return spec;
}

Form DrawForm(Dice& dice, const LayerSpec& spec, int tokens) {
  const auto given = static_cast<Given>(dice.OneIn(2) ? 0 : dice.From(1, 3));
  const BatchKind kind = {.given = given};
  Form form = {.top_k = dice.From(1, spec.top_k),
               .routed_only = given == Given::kIdsAndWeights && dice.OneIn(2),
               .tokens_per_segment = dice.From(1, tokens)};
  if (kind.has_logits()) {
    form.logits = RandomValues(std::int64_t{tokens} * spec.num_experts, tokens);
  }
  for (int slot = 0; slot < tokens * form.top_k && kind.has_ids(); ++slot) {
    form.ids.push_back(dice.From(kNoExpert, spec.num_experts - 1));
    if (!kind.has_logits()) form.weights.push_back(dice.Fraction());
  }
  return form;
}

Form Slice(Form form, int tokens, int first, int count) {
  const auto cut = [&](auto& values) {
    const std::ptrdiff_t width = std::ssize(values) / tokens;
    values = {values.begin() + first * width, values.begin() + (first + count) * width};
  };
  cut(form.logits);
  cut(form.ids);
  cut(form.weights);
  return form;
}

using Property = DeviceTest;
EXPERTD_ON_EVERY_DEVICE(Property);

TEST_P(Property, RandomLayersMatchTheReferenceInAnyBatch) {
  for (int seed = 0; seed < 200; ++seed) {
    Dice dice(seed);
    const std::vector<Format> formats = Bf16LayerFormats();
    Format routed = dice.OneIn(4) ? Format::kBf16 : formats.at(seed % formats.size());
    Format others =
        dice.OneIn(2) ? routed : formats.at(dice.From(0, static_cast<int>(formats.size()) - 1));
    const LayerSpec spec = DrawSpec(dice, IsQuantized(routed) || IsQuantized(others));
    if (spec.compute_type == DType::kF16) routed = others = Format::kF16;
    // The tolerance for FP8 is that of one expert, not of a chain of quantised GEMMs.
    if (spec.latent_size > 0 && HasFp8Activations(others)) others = Format::kBf16;
    const int first_expert = dice.OneIn(5) ? dice.From(0, spec.num_experts - 1) : 0;
    const int tokens = dice.From(1, dice.OneIn(3) ? 1500 : 40);
    SCOPED_TRACE(testing::Message() << "seed " << seed << ": " << tokens << " tokens, "
                                    << FormatName(routed) << ", " << OptionsText(spec));
    LoadedLayer layer(NewBackend(), CreateDemoWeights(spec, 1, routed, others), tokens,
                      ExpertRange{first_expert, spec.num_experts - first_expert});
    const Form form = DrawForm(dice, spec, tokens);
    const int width = form.routed_only ? spec.routed_size() : spec.hidden_size;
    std::vector<float> x = RandomValues(std::int64_t{tokens} * width, seed);
    RoundTo(spec.compute_type, x);
    const std::vector<float> all = layer.Run(x, form).output;
    for (const int most : {1, 8, tokens}) {
      const int count = dice.From(1, std::min(most, tokens));
      const int first = dice.From(0, tokens - count);
      const std::span some = RowsOf(x, width, first, count);
      const Form part = Slice(form, tokens, first, count);
      EXPECT_TRUE(SameBits(layer.Run(some, part).output, RowsOf(all, width, first, count)));
      if (most == 8) {
        EXPECT_THAT(layer.Check(some, part), IsOk());
      }
    }
  }
}

}  // namespace
}  // namespace expertd
