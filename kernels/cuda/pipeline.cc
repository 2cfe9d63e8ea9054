#include "kernels/cuda/pipeline.h"

#include <algorithm>

#include "kernels/cuda/runtime.h"
#include "kernels/cuda/tiles.h"

namespace expertd::gpu {
namespace {

// Calls `launch` with one kind of the batch's rows, as many segments at a time as a RowMap holds.
template <typename Launcher>
void ForEachRowMap(const Batch& batch, Rows Segment::* which, const Launcher& launch) {
  if (!(batch.segments.front().*which)) return;
  const int width = (batch.segments.front().*which).width;
  RowMap map = {.width = width, .stride = width};
  for (const Segment& segment : batch.segments) {
    const Rows& rows = segment.*which;
    map.parts.at(map.num_parts++) = {.data = rows.data,
                                     .scales = reinterpret_cast<float*>(segment.input_scales.data),
                                     .first_token = map.end_token,
                                     .dtype = rows.dtype};
    map.end_token += segment.tokens;
    if (map.num_parts == RowMap::kMaxParts || &segment == &batch.segments.back()) {
      launch(map);
      map.num_parts = 0;
    }
  }
}

RowMap RowsOf(const Matrix& matrix, int count) {
  return {.width = matrix.width,
          .stride = StrideOf(matrix.width),
          .end_token = count,
          .num_parts = 1,
          .parts = {{{.data = matrix.data, .dtype = matrix.dtype}}}};
}

}  // namespace

Pipeline::Pipeline(const Residency& residency, const DeviceLayer& layer, const Scratch& scratch,
                   const Batch& batch, const Chain& chain)
    : layer_(layer),
      scratch_(scratch),
      batch_(batch),
      chain_(chain),
      pass_{.spec = residency.spec,
            .router_shape = RouterShape(residency.spec),
            .kind = batch.kind,
            .held = residency.experts,
            .tokens = batch.tokens(),
            .plan = scratch.plan,
            .logits = scratch.logits,
            .router = layer.router,
            .router_bias = layer[Role::kRouterBias],
            .selection_bias = layer[Role::kSelectionBias],
            .expert_scales = layer[Role::kExpertScales],
            .output_gain = layer[Role::kOutputGain]} {
  pass_.spec.router.logit_scale *= layer.router_scale;
  const int slots = pass_.tokens * kind().top_k;
  // The router's choices are distinct, so no expert then gets more than one tile.
  const bool few = kind().given == Given::kNothing && pass_.tokens <= kFewTokens &&
                   slots <= kFewSlots && spec().num_experts <= kFewExperts &&
                   pass_.tokens * pass_.router_shape.rows <= kFewLogits;
  pass_.regime = few ? Regime::kFew : RegimeOf(FormatOf(Gemm::kUp), slots, spec().num_experts);
  pass_.tile_tokens = TileOf(FormatOf(Gemm::kUp), pass_.regime).item_tokens();
  if (pass_.regime == Regime::kFew) pass_.logits = pass_.plan.few_logits;
  for (const Gemm product : kGemms) {
    runs_[product] = residency.CountOf(product) > 0 && (IsRouted(product) || !kind().routed_only);
  }
}

absl::Status Pipeline::Ingest() {
  Chain chain = chain_;  // Of its own, so that Run's first kernel waits for all of it.
  const auto gather = [&](Rows Segment::* which, const Matrix& target) {
    ForEachRowMap(batch_, which, [&](const RowMap& map) {
      if (f16()) return LaunchScaleRows(map, target, chain);
      LaunchIngest(map, target.data, DType::kBF16, StrideOf(target.width), chain);
    });
  };
  gather(&Segment::input, input());
  gather(&Segment::router_input, scratch_.r);
  ForEachRowMap(batch_, &Segment::logits, [&](const RowMap& map) {
    LaunchIngest(map, scratch_.logits, DType::kF32, pass_.router_shape.rows, chain);
  });
  return Check(chain.error, "to read the inputs");
}

absl::Status Pipeline::Run(const Routes& routes) {
  pass_.routes = routes;
  if (f16()) scratch_.x.plain = scratch_.x.quantized;
  if (spec().latent_size == 0) {
    Prepare(scratch_.x, {Gemm::kUp, Gemm::kSharedUp});
  } else {
    Prepare(scratch_.x, {Gemm::kLatentIn, Gemm::kSharedUp});
  }
  Route();
  if (spec().latent_size > 0) {
    Project(Gemm::kLatentIn, scratch_.x, scratch_.v.plain);
    const Norm norm = kind().routed_only ? Norm{} : spec().latent_norm;
    Prepare(scratch_.v, {Gemm::kUp}, {.norm = norm, .gain = layer_[Role::kLatentGain]});
    if (!kind().routed_only) ScaleRows(scratch_.v, pass_.tokens);
  }
  RunExperts();
  Finalize();
  return Check(chain_.error, "to run a layer");
}

absl::Status Pipeline::RunAlone(Stage stage, std::int32_t* ids) {
  pass_.logits = scratch_.logits;
  if (stage == Stage::kRouter) {
    LaunchRouter(pass_, scratch_.x.plain, nullptr, chain_);
  } else if (stage == Stage::kTopK) {
    pass_.routes = {ids, pass_.plan.weights};
    pass_.held = {};  // So that nothing is counted.
    LaunchSelect(pass_, chain_);
  } else {
    Finalize();
  }
  return Check(chain_.error, "to run a stage");
}

void Pipeline::Prepare(const Operand& rows, std::initializer_list<Gemm> takers, RowWork work) {
  for (const Gemm taker : takers) {
    if (!runs_[taker]) continue;
    if (TakesFp8(taker)) work.quantized = rows.quantized;
    if (!IsShared(taker)) continue;
    work.gate_weights = layer_[Role::kSharedWeight];
    work.gates = scratch_.gates;
  }
  work.rows = rows.plain;
  if (work.norm.enabled || work.gates != nullptr || work.quantized.data != nullptr) {
    LaunchRowWork(work, pass_.tokens, chain_);
  }
}

void Pipeline::ScaleRows(const Operand& rows, int count) {
  if (f16()) LaunchScaleRows(RowsOf(rows.plain, count), rows.quantized, chain_);
}

void Pipeline::Route() {
  if (kind().given == Given::kNothing) {
    const Matrix& r = spec().router.separate_input ? scratch_.r : scratch_.x.plain;
    Prepare({r}, {}, {.norm = spec().router.input_norm, .inverse_rms = scratch_.inverse_rms});
    LaunchRouter(pass_, r, scratch_.inverse_rms, chain_);
  }
  if (pass_.regime == Regime::kFew) return;
  LaunchSelect(pass_, chain_);
  LaunchPlace(pass_, chain_);
}

ProductWork Pipeline::WorkFor(Gemm product, const Operand& input, const Matrix& output) const {
  ProductWork work = {.matrices = layer_.matrices[product],
                      .shape = layer_.shapes[product],
                      .input = FormFor(product, input),
                      .output = output,
                      .routed = IsRouted(product),
                      .activated = IsActivated(product)};
  if (IsRouted(product) || IsShared(product)) {
    work.progress = work.routed ? pass_.plan.routed_progress : pass_.plan.shared_progress;
    const Gemm up = work.routed ? Gemm::kUp : Gemm::kSharedUp;
    if (!work.activated) work.awaited_pairs = layer_.shapes[up].pairs;
  }
  return work;
}

void Pipeline::Multiply(std::initializer_list<ProductWork> products) {
  const Format format = products.begin()->shape.format;
  const bool routed = std::ranges::any_of(products, &ProductWork::routed);
  ProductList list = {
      .count = static_cast<int>(products.size()),
      .routed = routed,
      .regime =
          routed || pass_.regime == Regime::kFew ? pass_.regime : RegimeOf(format, pass_.tokens, 1),
      .next_ticket =
          &pass_.plan.next_tickets[std::ptrdiff_t{kCounterStride} * product_launches_++]};
  std::ranges::copy(products, list.products.begin());
  for (ProductWork& work : std::span(list.products).first(list.count)) {
    const int matrices = work.routed ? std::min(pass_.tokens * kind().top_k, pass_.held.count) : 1;
    const bool halve =
        list.regime == Regime::kFew && matrices * work.shape.pairs <= chain_.sm_count;
    work.item_pairs = halve ? 1 : TileOf(format, list.regime).pairs;
  }
  const auto plain = spec().compute_type == DType::kF16 ? LaunchF16Products : LaunchBf16Products;
  (HasFp8Activations(format)  ? LaunchFp8Products
   : format == Format::kMxfp4 ? LaunchMxfp4Products
                              : plain)(pass_, list, chain_);
}

void Pipeline::Project(Gemm product, const Operand& input, const Matrix& output) {
  if (runs_[product]) Multiply({WorkFor(product, input, output)});
}

void Pipeline::RunExperts() {
  const Format format = FormatOf(Gemm::kUp);
  const Format shared_format = FormatOf(Gemm::kSharedUp);
  const auto output_for = [&](Gemm down, const Operand& h) {
    return TakesFp8(down) ? h.quantized : h.plain;
  };
  const ProductWork up = WorkFor(Gemm::kUp, routed_input(), output_for(Gemm::kDown, scratch_.h));
  const ProductWork down = WorkFor(Gemm::kDown, scratch_.h, scratch_.y);
  // An F16 row's scale depends on all of it, so the down items cannot start as its parts are done.
  const int slots = pass_.tokens * kind().top_k;
  if (!runs_[Gemm::kSharedUp]) {
    if (!f16()) return Multiply({up, down});
    Multiply({up});
    ScaleRows(scratch_.h, slots);
    return Multiply({down});
  }

  const ProductWork shared_up =
      WorkFor(Gemm::kSharedUp, scratch_.x, output_for(Gemm::kSharedDown, scratch_.shared_h));
  const ProductWork shared_down = WorkFor(Gemm::kSharedDown, scratch_.shared_h, scratch_.shared_y);
  if (f16()) {
    Multiply({shared_up, up});
    ScaleRows(scratch_.shared_h, pass_.tokens);
    ScaleRows(scratch_.h, slots);
    return Multiply({shared_down, down});
  }
  if (format == shared_format || (HasFp8Activations(format) && HasFp8Activations(shared_format))) {
    return Multiply({shared_up, up, shared_down, down});
  }
  Multiply({shared_up, shared_down});
  Multiply({up, down});
}

void Pipeline::Finalize() {
  Sum sum = {.rows = scratch_.y, .routed = true};
  if (runs_[Gemm::kLatentOut]) {
    LaunchFinalize(pass_, sum, RowsOf(scratch_.v.plain, pass_.tokens), chain_);
    ScaleRows(scratch_.v, pass_.tokens);
    Prepare(scratch_.v, {Gemm::kLatentOut});
    Project(Gemm::kLatentOut, scratch_.v, scratch_.projected);
    sum = {.rows = scratch_.projected};
  }
  if (runs_[Gemm::kSharedDown]) {
    sum.shared = scratch_.shared_y;
    sum.gates = scratch_.gates;
  }
  sum.ends_batch = true;
  ForEachRowMap(batch_, &Segment::output,
                [&](const RowMap& map) { LaunchFinalize(pass_, sum, map, chain_); });
}

}  // namespace expertd::gpu
