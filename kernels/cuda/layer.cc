#include "kernels/cuda/layer.h"

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "kernels/cuda/common/runtime.h"
#include "kernels/cuda/params.h"
#include "kernels/cuda/routing/routing.h"
#include "kernels/cuda/rows/rows.h"

namespace expertd::gpu {
namespace {

// Calls `launch` with one kind of the batch's rows, as many segments at a time as a RowMap holds.
// A `stride` of 0 means dense rows.
template <typename Launcher>
void ForEachRowMap(const Batch& batch, Rows Segment::* which, int stride, const Launcher& launch) {
  const Rows& first = batch.segments.front().*which;
  if (!first) return;
  RowMap map;
  map.width = first.width;
  map.stride = stride > 0 ? stride : first.width;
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

// The kernels of one batch, in order.
class LayerLauncher {
 public:
  LayerLauncher(const LayerWeights& weights, const Workspace& workspace,
                const LayerTensors& tensors, cudaStream_t stream)
      : weights_(weights),
        workspace_(workspace),
        tensors_(tensors),
        params_(ParamsFor(weights, workspace, tensors.batch, tensors.routes)),
        chain_{.stream = stream, .sm_count = workspace.sm_count},
        x_(workspace.x),
        v_(workspace.v) {}

  absl::Status Run() {
    Ingest();
    chain_.SerializeNextLaunch();  // The router reads its input without waiting.
    Prepare(x_, {latent() ? Gemm::kLatentIn : Gemm::kUp, Gemm::kSharedUp});
    Route();
    if (latent()) ProjectIn();
    RunExperts();
    Finalize();
    return Check(chain_.error, "to run a layer");
  }

 private:
  const LayerSpec& spec() const { return params_.spec; }
  const BatchKind& kind() const { return params_.kind; }
  int slots() const { return params_.tokens * kind().top_k; }
  bool latent() const { return spec().latent_size > 0; }
  bool f16() const { return spec().compute_type == DType::kF16; }
  Operand& routed_input() { return latent() ? v_ : x_; }
  const GpuFormat& FormatOf(Gemm gemm) const { return weights_.gemms[gemm].format; }

  bool Runs(Gemm gemm) const {
    return weights_.gemms[gemm].count > 0 && (IsRouted(gemm) || !kind().routed_only);
  }

  bool ReadsFp8(Gemm gemm) const {
    const GpuFormat& format = FormatOf(gemm);
    return HasFp8Activations(format.format) && StoresFp8(format.tile_shapes[params_.regime]);
  }

  bool CanReadInputInPlace() const {
    const Rows& input = tensors_.batch.segments.front().input;
    return !f16() && input.dtype == DType::kBF16 &&
           tensors_.device_input_stride == StrideOf(input.width) &&
           reinterpret_cast<std::uintptr_t>(input.data) % kChunkBytes == 0;
  }

  void Ingest() {
    const Batch& batch = tensors_.batch;
    const auto ingest = [&](Rows Segment::* which, int stride, const Matrix& target) {
      ForEachRowMap(batch, which, stride, [&](const RowMap& map) {
        if (f16()) return LaunchScaleRows(map, target, chain_);
        LaunchIngest(map, target.data, target.dtype, StrideOf(target.width), chain_);
      });
    };
    Operand& input = kind().routed_only ? routed_input() : x_;
    if (CanReadInputInPlace()) {
      input.plain.data = batch.segments.front().input.data;
    } else {
      ingest(&Segment::input, tensors_.device_input_stride, f16() ? input.scaled : input.plain);
    }
    ingest(&Segment::router_input, 0, workspace_.r);
    ForEachRowMap(batch, &Segment::logits, 0, [&](const RowMap& map) {
      LaunchIngest(map, workspace_.logits, DType::kF32, params_.router_layout.rows, chain_);
    });
  }

  // Does `work` on the rows, and whatever else the GEMMs that take them need.
  void Prepare(const Operand& rows, std::initializer_list<Gemm> takers, Preparation work = {}) {
    work.rows = rows.plain;
    for (const Gemm taker : takers) {
      if (!Runs(taker)) continue;
      if (ReadsFp8(taker)) work.quantized = rows.scaled;
      if (!IsShared(taker)) continue;
      work.gate_weights = weights_[Role::kSharedWeight];
      work.gates = workspace_.gates;
    }
    LaunchPrepare(work, params_.tokens, chain_);
  }

  // In an F16 layer, turns the first `count` rows that a kernel wrote into a GEMM's input.
  void ScaleRows(const Operand& rows, int count) {
    if (f16()) LaunchScaleRows(RowMap::Of(rows.plain, count), rows.scaled, chain_);
  }

  void Route() {
    if (kind().given == Given::kNothing) {
      const Matrix& r = spec().router.separate_input ? workspace_.r : x_.plain;
      LaunchPrepare(
          {.rows = r, .norm = spec().router.input_norm, .inverse_rms = workspace_.inverse_rms},
          params_.tokens, chain_);
      LaunchRouter(params_, r, workspace_.inverse_rms, chain_);
    }
    if (!params_.polls_logits()) LaunchTopK(params_, chain_);
    if (params_.regime != Regime::kFew) LaunchSort(params_, chain_);
  }

  void ProjectIn() {
    if (kind().routed_only) return Prepare(v_, {Gemm::kUp});
    LaunchGemms({ArgsOf(Gemm::kLatentIn, x_, v_.plain)});
    Prepare(v_, {Gemm::kUp}, {.norm = spec().latent_norm, .gain = weights_[Role::kLatentGain]});
    ScaleRows(v_, params_.tokens);
  }

  struct BoundGemm {
    const GpuFormat* format;
    GemmArgs args;
  };

  BoundGemm ArgsOf(Gemm gemm, const Operand& input, const Matrix& output) const {
    const GemmWeights& weights = weights_.gemms[gemm];
    GemmArgs args = {.matrices = weights.matrices,
                     .shape = weights.shape,
                     .input = f16() || ReadsFp8(gemm) ? input.scaled : input.plain,
                     .output = output,
                     .routed = IsRouted(gemm),
                     .activated = IsActivated(gemm),
                     .activation = spec().ActivationOf(IsShared(gemm))};
    if (IsRouted(gemm) || IsShared(gemm)) {
      args.progress = args.routed ? params_.plan.routed_progress : params_.plan.shared_progress;
      const Gemm up = args.routed ? Gemm::kUp : Gemm::kSharedUp;
      if (!args.activated) args.awaited_panels = weights_.gemms[up].shape.panels;
    }
    return {&weights.format, args};
  }

  // One launch, of GEMMs that have the same kernel.
  void LaunchGemms(std::initializer_list<BoundGemm> gemms) {
    const GpuFormat& format = *gemms.begin()->format;
    GemmList list;
    list.routed = std::ranges::any_of(gemms, [](const BoundGemm& g) { return g.args.routed; });
    list.regime = params_.regime;
    list.work_counter = &params_.plan.work_counters[std::ptrdiff_t{kCounterStride} * launches_++];
    if (!list.routed && list.regime != Regime::kFew) {
      list.regime = format.tile_shapes.RegimeFor(params_.tokens, /*experts=*/1);
    }
    for (const BoundGemm& gemm : gemms) {
      GemmArgs& args = list.gemms.at(list.count++);
      args = gemm.args;
      const int matrices = args.routed ? std::min(slots(), params_.held.count) : 1;
      const bool sm_for_each_panel =
          list.regime == Regime::kFew && matrices * args.shape.panels <= chain_.sm_count;
      args.work_panels = sm_for_each_panel ? 1 : format.tile_shapes[list.regime].panels;
    }
    format.launch_gemms(params_, list, chain_);
  }

  void RunExperts() {
    const Operand& h = workspace_.h;
    const Operand& shared_h = workspace_.shared_h;
    const BoundGemm up =
        ArgsOf(Gemm::kUp, routed_input(), ReadsFp8(Gemm::kDown) ? h.scaled : h.plain);
    const BoundGemm down = ArgsOf(Gemm::kDown, h, workspace_.y);
    const BoundGemm shared_up =
        ArgsOf(Gemm::kSharedUp, x_, ReadsFp8(Gemm::kSharedDown) ? shared_h.scaled : shared_h.plain);
    const BoundGemm shared_down = ArgsOf(Gemm::kSharedDown, shared_h, workspace_.shared_y);
    const bool shared = Runs(Gemm::kSharedUp);

    // An F16 row's scale depends on all of the row, so there down cannot share a launch with up.
    if (f16() && shared) {
      LaunchGemms({shared_up, up});
      ScaleRows(shared_h, params_.tokens);
      ScaleRows(h, slots());
      LaunchGemms({shared_down, down});
    } else if (f16()) {
      LaunchGemms({up});
      ScaleRows(h, slots());
      LaunchGemms({down});
    } else if (shared && shared_up.format->launch_gemms == up.format->launch_gemms) {
      LaunchGemms({shared_up, up, shared_down, down});
    } else {
      if (shared) LaunchGemms({shared_up, shared_down});
      LaunchGemms({up, down});
    }
  }

  void Finalize() {
    Sum sum = {.rows = workspace_.y, .routed = true};
    if (Runs(Gemm::kLatentOut)) {
      LaunchFinalize(params_, sum, RowMap::Of(v_.plain, params_.tokens), chain_);
      Prepare(v_, {Gemm::kLatentOut}, {.norm = spec().sum_norm, .gain = weights_[Role::kSumGain]});
      ScaleRows(v_, params_.tokens);
      LaunchGemms({ArgsOf(Gemm::kLatentOut, v_, workspace_.projected)});
      sum = {.rows = workspace_.projected};
    }
    if (Runs(Gemm::kSharedDown)) {
      sum.shared = workspace_.shared_y;
      sum.gates = workspace_.gates;
    }
    sum.ends_batch = true;
    ForEachRowMap(tensors_.batch, &Segment::output, 0,
                  [&](const RowMap& map) { LaunchFinalize(params_, sum, map, chain_); });
  }

  const LayerWeights& weights_;
  const Workspace& workspace_;
  const LayerTensors& tensors_;
  BatchParams params_;
  LaunchChain chain_;
  // The workspace's, unless the caller's input takes the place of one.
  Operand x_;
  Operand v_;
  int launches_ = 0;  // Of the GEMM kernel.
};

}  // namespace

absl::Status Enqueue(const LayerWeights& weights, const Workspace& workspace,
                     const LayerTensors& tensors, cudaStream_t stream) {
  return LayerLauncher(weights, workspace, tensors, stream).Run();
}

}  // namespace expertd::gpu
