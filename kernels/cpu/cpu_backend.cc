#include "kernels/cpu/cpu_backend.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <numeric>
#include <vector>

#include "base/host_limits.h"
#include "base/status.h"
#include "kernels/activation.h"
#include "kernels/cpu/gemm.h"
#include "kernels/cpu/routing.h"
#include "kernels/row_scale.h"
#include "tensor/dtype.h"

namespace expertd::cpu {
namespace {

struct Scratch {
  Scratch() = default;
  Scratch(const LayerSpec& spec, const BatchBudget& budget)
      : x(budget.tokens, spec.hidden_size),
        r(budget.tokens, spec.router.separate_input ? spec.hidden_size : 0),
        logits(budget.tokens, spec.num_experts),
        v(budget.tokens, spec.latent_size),
        h(budget.slots, spec.expert_width),
        y(budget.slots, spec.routed_size()),
        shared_h(budget.tokens, spec.shared_width),
        shared_y(budget.tokens, spec.shared_width > 0 ? spec.hidden_size : 0) {}

  auto all() { return std::array{&x, &r, &logits, &v, &h, &y, &shared_h, &shared_y}; }

  Activations x;  // The input, and at the end the routed part of the output.
  Activations r;
  Activations logits;
  Activations v;  // The latent input, and then the latent sum.
  Activations h;
  Activations y;
  Activations shared_h;
  Activations shared_y;
};

struct Layer {
  Layer(const Residency& residency, const PerGemm<Format>& formats)
      : router(ShapeOf(residency.spec, Role::kRouter), false,
               {CodeTypeOf(residency.spec.held_router_type())}) {
    for (const Gemm gemm : kGemms) {
      const GemmSpec spec = SpecOf(residency.spec, gemm);
      const Encoding encoding = EncodingFor(formats[gemm], spec.shape);
      matrices[gemm].assign(residency.CountOf(gemm), {spec.shape, spec.gated(), encoding});
    }
  }

  // Empty if the layer lacks it.
  std::span<const float> operator[](Role role) const {
    const auto found = parameters.find(role);
    return found == parameters.end() ? std::span<const float>() : found->second;
  }

  PackedMatrix router;
  PerGemm<std::vector<PackedMatrix>> matrices;
  Parameters parameters;
};

void MultiplyBy(std::span<float> row, std::span<const float> gain) {
  for (std::size_t i = 0; i < gain.size(); ++i) row[i] *= gain[i];
}

float InverseRms(std::span<const float> row, const Norm& norm) {
  if (!norm.enabled) return 1;
  const float squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0F);
  return 1 / std::sqrt(squares / static_cast<float>(row.size()) + norm.epsilon);
}

void ReadRow(const Rows& rows, std::int64_t token, std::span<float> out) {
  Convert(rows.dtype, rows.Row(token), DType::kF32, out.data(), std::ssize(out));
}

void RoundInput(DType compute_type, std::span<float> row) {
  if (compute_type == DType::kBF16) return RoundTo(compute_type, row);
  const RowScale scale = RowScale::Of(row);
  for (float& value : row) value *= scale.inverse;
  RoundTo(compute_type, row);
  for (float& value : row) value *= scale.value;
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads) : threads_(threads) {}

  std::string device() const override {
    return absl::StrCat("cpu: ", SimdTarget(), ", ", threads_,
                        threads_ == 1 ? " thread" : " threads");
  }

  std::string numerics() const override { return absl::StrCat("cpu ", SimdTarget()); }

  absl::StatusOr<HostMemory> AllocateHost(std::int64_t bytes) override {
    HostMemory memory(static_cast<std::byte*>(std::malloc(bytes)), std::free);
    if (memory) return memory;
    return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", bytes, " bytes"));
  }

  absl::Status Start(const Batch& batch) override {
    kind_ = batch.kind;
    layer_ = &layers_.at(kind_.layer);
    own_spec_ = residency().OwnSpec(kind_.layer);
    tokens_.clear();
    for (const Segment& segment : batch.segments) {
      for (int i = 0; i < segment.tokens; ++i) tokens_.push_back({&segment, i});
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Progress> Poll() override {
    const bool latent = spec().latent_size > 0;
    const bool projects = latent && !kind_.routed_only;
    const bool shared = residency().CountOf(Gemm::kSharedUp) > 0 && !kind_.routed_only;
    const Activations& v = latent ? scratch_.v : scratch_.x;
    const Activations& ends = kind_.routed_only ? v : scratch_.x;
    Ingest(ends);
    if (kind_.given == Given::kNothing) ComputeLogits();
    Route();
    if (shared) RunSharedExpert();
    if (projects) ProjectIn();
    RunRoutedExperts(v);
    Combine(v);
    if (projects) ProjectOut();
    Emit(ends, shared);
    rows_of_expert_.resize(plan_.first_row.size());
    std::adjacent_difference(plan_.first_row.begin(), plan_.first_row.end(),
                             rows_of_expert_.begin());
    return Progress::kDone;
  }

  std::span<const int> rows_of_expert() const override {
    return std::span(rows_of_expert_).subspan(1);
  }

 private:
  struct Token {
    const Segment* segment;
    std::int64_t index;  // Within the segment.
  };

  const LayerSpec& spec() const { return own_spec_; }  // Of the running batch's layer.

  absl::StatusOr<Footprint> Measure() override {
    Footprint footprint = {.free = AvailableMemoryBytes()};
    for (const auto& [number, formats] : residency().layers) {
      const Layer layer(residency(), formats);
      footprint.layers[number] = layer.router.bytes();
      for (const std::vector<PackedMatrix>& matrices : layer.matrices) {
        if (matrices.empty()) continue;
        footprint.layers[number] += std::ssize(matrices) * matrices[0].bytes();
        footprint.scratch = std::max(footprint.scratch, matrices[0].bytes());  // For staging.
      }
    }
    for (Scratch scratch(residency().spec, residency().budget);
         const Activations* rows : scratch.all()) {
      footprint.scratch += rows->bytes();
    }
    return footprint;
  }

  absl::Status Allocate() override {
    for (const auto& [number, formats] : residency().layers) {
      layers_.try_emplace(number, residency(), formats);
    }
    scratch_ = Scratch(residency().spec, residency().budget);
    for (Activations* rows : scratch_.all()) rows->Allocate();
    return absl::OkStatus();
  }

  absl::Status LoadParameters(int number, Parameters parameters) override {
    const std::vector<float> router = std::move(parameters.extract(Role::kRouter).mapped());
    const DType dtype = residency().spec.held_router_type();
    staging_.resize(router.size() * SizeOf(dtype));
    Convert(DType::kF32, router.data(), dtype, staging_.data(), std::ssize(router));
    Layer& layer = layers_.at(number);
    layer.router.Pack(0, staging_.data());
    layer.parameters = std::move(parameters);
    return absl::OkStatus();
  }

  absl::Status LoadMatrix(const WeightSource& source, const MatrixToLoad& matrix) override {
    return layers_.at(matrix.weights.layer)
        .matrices[matrix.gemm][matrix.index]
        .Load(source, matrix, staging_);
  }

  // Calls `work(t, segment, index within it)` for each token, in parallel.
  template <typename Work>
  void ForEachToken(const Work& work) {
    const int tokens = static_cast<int>(tokens_.size());
#pragma omp parallel for num_threads(threads_) if (tokens > 1)
    for (int t = 0; t < tokens; ++t) work(t, *tokens_[t].segment, tokens_[t].index);
  }

  void Ingest(const Activations& input) {
    ForEachToken([&](int t, const Segment& segment, std::int64_t index) {
      const std::span x = input[t];
      ReadRow(segment.input, index, x);
      for (std::size_t i = 0; i < x.size() && segment.input_scales; ++i) {
        x[i] *= segment.input_scales.Row<float>(index)[i / kFp8Group];
      }
      RoundInput(spec().compute_type, x);
      if (kind_.has_logits()) ReadRow(segment.logits, index, scratch_.logits[t]);
      if (!segment.router_input) return;
      ReadRow(segment.router_input, index, scratch_.r[t]);
      RoundInput(spec().compute_type, scratch_.r[t]);
    });
  }

  void ComputeLogits() {
    const RouterSpec& router = spec().router;
    const Activations& r = router.separate_input ? scratch_.r : scratch_.x;
    const std::array every_token = {0, static_cast<int>(tokens_.size())};
    RunGemm({std::span(&layer_->router, 1), every_token, r, scratch_.logits}, threads_);
    const std::span bias = (*layer_)[Role::kRouterBias];
    ForEachToken([&](int t, const Segment& /*segment*/, std::int64_t /*index*/) {
      const float factor = router.logit_scale * InverseRms(r[t], router.input_norm);
      for (std::size_t e = 0; float& logit : scratch_.logits[t]) {
        logit = logit * factor + (bias.empty() ? 0 : bias[e++]);
      }
    });
  }

  void Route() {
    const std::size_t top_k = kind_.top_k;
    ids_.resize(tokens_.size() * top_k);
    weights_.resize(ids_.size());
    ForEachToken([&](int t, const Segment& segment, std::int64_t index) {
      const std::span ids(&ids_[t * top_k], top_k);
      const std::span weights(&weights_[t * top_k], top_k);
      if (kind_.has_ids()) std::copy_n(segment.ids.Row<std::int32_t>(index), top_k, ids.begin());
      if (kind_.given == Given::kIdsAndWeights) {
        ReadRow(segment.weights, index, weights);
      } else {
        TokenRouter router(spec(), scratch_.logits[t]);
        if (!kind_.has_ids()) router.Choose((*layer_)[Role::kSelectionBias], ids);
        router.Weigh(ids, (*layer_)[Role::kExpertScales], weights);
        if (segment.ids) std::ranges::copy(ids, segment.ids.Row<std::int32_t>(index));
        for (std::size_t k = 0; k < top_k && kind_.has_ids() && spec().router.skip_nonpositive;
             ++k) {
          if (ids[k] != kNoExpert && router.score(ids[k]) <= 0) {
            ids[k] = kNoExpert;
            weights[k] = 0;
          }
        }
        if (segment.weights) std::ranges::copy(weights, segment.weights.Row<float>(index));
      }
      for (std::int32_t& id : ids) id = residency().experts.IndexOf(id);
    });
    plan_.Build(ids_, weights_, kind_.top_k, residency().experts.count);
  }

  GemmJob JobFor(Gemm gemm, std::span<const int> first_row, const Activations& input,
                 const Activations& output) const {
    return {layer_->matrices[gemm],
            first_row,
            input,
            output,
            spec().intermediate_type(),
            IsActivated(gemm) ? &spec().ActivationOf(IsShared(gemm)) : nullptr};
  }

  void RunDense(Gemm gemm, const Activations& input, const Activations& output) {
    const std::array every_token = {0, static_cast<int>(tokens_.size())};
    RunGemm(JobFor(gemm, every_token, input, output), threads_);
  }

  void RunSharedExpert() {
    RunDense(Gemm::kSharedUp, scratch_.x, scratch_.shared_h);
    RunDense(Gemm::kSharedDown, scratch_.shared_h, scratch_.shared_y);
    const std::span w = (*layer_)[Role::kSharedWeight];
    const float scale = spec().shared_scale;
    if (w.empty() && scale == 1) return;
    ForEachToken([&](int t, const Segment& /*segment*/, std::int64_t /*index*/) {
      const float gate =
          w.empty() ? 1
                    : TimesSigmoid(
                          1, std::inner_product(w.begin(), w.end(), scratch_.x[t].begin(), 0.0F));
      for (float& value : scratch_.shared_y[t]) value *= gate * scale;
    });
  }

  void NormalizeLatent(const Norm& norm, Role gain) {
    if (!norm.enabled) return;
    ForEachToken([&](int t, const Segment& /*segment*/, std::int64_t /*index*/) {
      const std::span v = scratch_.v[t];
      const float factor = InverseRms(v, norm);
      for (float& value : v) value *= factor;
      MultiplyBy(v, (*layer_)[gain]);
      RoundTo(spec().intermediate_type(), v);
    });
  }

  void ProjectIn() {
    RunDense(Gemm::kLatentIn, scratch_.x, scratch_.v);
    NormalizeLatent(spec().latent_norm, Role::kLatentGain);
  }

  void ProjectOut() {
    NormalizeLatent(spec().sum_norm, Role::kSumGain);
    RunDense(Gemm::kLatentOut, scratch_.v, scratch_.x);
  }

  void RunRoutedExperts(const Activations& input) {
    GemmJob up = JobFor(Gemm::kUp, plan_.first_row, input, scratch_.h);
    up.input_of_row = plan_.token_of_row;
    if (spec().weight_on_input) up.row_weights = plan_.weight_of_row;
    RunGemm(up, threads_);
    RunGemm(JobFor(Gemm::kDown, plan_.first_row, scratch_.h, scratch_.y), threads_);
  }

  // The weighted sum of each token's expert outputs, in the order of its slots.
  void Combine(const Activations& sums) {
    const std::span gain = (*layer_)[Role::kOutputGain];
    const bool gain_first = spec().gain_before_output_norm;
    ForEachToken([&](int t, const Segment& /*segment*/, std::int64_t /*index*/) {
      const std::span sum = sums[t];
      std::ranges::fill(sum, 0.0F);
      for (int slot = t * kind_.top_k; slot < (t + 1) * kind_.top_k; ++slot) {
        if (plan_.row_of_slot[slot] < 0) continue;
        const std::span y = scratch_.y[plan_.row_of_slot[slot]];
        if (gain_first) MultiplyBy(y, gain);
        const float weight =
            (spec().weight_on_input ? 1 : weights_[slot]) * InverseRms(y, spec().output_norm);
        for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += weight * y[i];
      }
      if (!gain_first) MultiplyBy(sum, gain);
      if (spec().latent_size > 0 && !kind_.routed_only) RoundTo(spec().intermediate_type(), sum);
    });
  }

  void Emit(const Activations& sums, bool shared) {
    ForEachToken([&](int t, const Segment& segment, std::int64_t index) {
      const std::span sum = sums[t];
      for (std::size_t i = 0; i < sum.size() && shared; ++i) sum[i] += scratch_.shared_y[t][i];
      Convert(DType::kF32, sum.data(), segment.output.dtype, segment.output.Row(index),
              std::ssize(sum));
    });
  }

  int threads_;
  std::map<int, Layer> layers_;
  std::vector<std::byte> staging_;
  Scratch scratch_;

  // The running batch.
  BatchKind kind_;
  const Layer* layer_ = nullptr;
  LayerSpec own_spec_;
  std::vector<Token> tokens_;
  std::vector<std::int32_t> ids_;  // [T, K]
  std::vector<float> weights_;     // [T, K]
  Plan plan_;
  std::vector<int> rows_of_expert_;  // From element 1.
};

}  // namespace

std::unique_ptr<Backend> CreateCpuBackend(int threads) {
  return std::make_unique<CpuBackend>(threads > 0 ? threads : AvailableCores());
}

}  // namespace expertd::cpu
