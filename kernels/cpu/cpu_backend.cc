#include "kernels/cpu/cpu_backend.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <vector>

#include "base/host_limits.h"
#include "base/status.h"
#include "kernels/cpu/packed_matrix.h"
#include "kernels/cpu/routing.h"
#include "tensor/dtype.h"

namespace expertd::cpu {
namespace {

// A task is this many rows by this many panels: the rows stay in L2 while the panels pass by.
constexpr int kRowsPerTask = 48;
constexpr int kPanelsPerTask = 4;

// Rows of floats. Pages are touched only when a batch needs them.
class Rows {
 public:
  Rows() = default;
  // An odd number of cache lines apart, so that a task's rows do not compete for the same L1 sets.
  Rows(std::int64_t count, int width) : count_(count), stride_(RoundUp(width, 32) + 16) {}

  void Allocate() { data_ = std::make_unique_for_overwrite<float[]>(count_ * stride_); }
  std::int64_t bytes() const { return count_ * stride_ * std::int64_t{sizeof(float)}; }
  std::int64_t stride() const { return stride_; }
  float* operator[](int row) const { return &data_[row * stride_]; }

 private:
  std::int64_t count_ = 0;
  std::int64_t stride_ = 0;
  std::unique_ptr<float[]> data_;
};

struct Activations {
  Activations() = default;
  Activations(const LayerSpec& spec, const BatchBudget& budget)
      : x(budget.tokens, spec.hidden_size),
        logits(budget.tokens, PackedMatrix(spec, Role::kRouter).padded_outputs()),
        h(budget.slots, PackedMatrix(spec, Role::kUp).padded_outputs()),
        y(budget.slots, PackedMatrix(spec, Role::kDown).padded_outputs()) {}

  std::array<Rows*, 4> all() { return {&x, &logits, &h, &y}; }

  Rows x;
  Rows logits;
  Rows h;
  Rows y;
};

struct Layer {
  explicit Layer(const LayerSpec& spec) {
    router.emplace_back(spec, Role::kRouter);
    for (int expert = 0; expert < spec.num_experts; ++expert) {
      up.emplace_back(spec, Role::kUp);
      down.emplace_back(spec, Role::kDown);
    }
  }

  std::vector<PackedMatrix>& of(Role role) {
    if (role == Role::kRouter) return router;
    return role == Role::kDown ? down : up;
  }

  std::vector<PackedMatrix> router;  // Just one.
  std::vector<PackedMatrix> up;
  std::vector<PackedMatrix> down;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads) : threads_(threads) {}

  std::string device() const override {
    return absl::StrCat("cpu: ", SimdTarget(), ", ", threads_,
                        threads_ == 1 ? " thread" : " threads");
  }

  absl::StatusOr<HostMemory> AllocateHost(std::int64_t bytes) override {
    HostMemory memory(static_cast<std::byte*>(std::malloc(bytes)), std::free);
    if (!memory)
      return absl::ResourceExhaustedError(absl::StrCat("cannot allocate ", bytes, " bytes"));
    return memory;
  }

  absl::Status Start(const Batch& batch) override {
    batch_ = &batch;
    return absl::OkStatus();
  }

  absl::Status Wait() override {
    const Layer& layer = layers_.at(batch_->kind.layer);
    Ingest();
    if (!batch_->kind.caller_routes) Route(layer);
    plan_.Build(ids_, batch_->kind.top_k, spec_.num_experts);
    Multiply(layer.up, plan_.first_row, activations_.h, spec_.compute_type,
             [&](int row) { return activations_.x[plan_.token_of_row[row]]; });
    Multiply(layer.down, plan_.first_row, activations_.y, spec_.compute_type,
             [&](int row) { return activations_.h[row]; });
    Finalize();
    return absl::OkStatus();
  }

 private:
  struct Token {
    const Segment* segment;
    std::int64_t index;  // Within the segment.
  };

  struct Task {
    const PackedMatrix* matrix;
    int first_row;
    int rows;
    int first_panel;
  };

  absl::StatusOr<Footprint> Measure(const LayerSpec& spec, const BatchBudget& budget) override {
    const auto bytes = [&](Role role) { return PackedMatrix(spec, role).bytes(); };
    Footprint footprint = {
        .layer = bytes(Role::kRouter) + spec.num_experts * (bytes(Role::kUp) + bytes(Role::kDown)),
        .scratch = std::max(bytes(Role::kRouter), bytes(Role::kDown)),
        .free = AvailableMemoryBytes()};
    for (Activations activations(spec, budget); const Rows* rows : activations.all()) {
      footprint.scratch += rows->bytes();
    }
    return footprint;
  }

  absl::Status Allocate(const LayerSpec& spec, std::span<const int> layers,
                        const BatchBudget& budget) override {
    spec_ = spec;
    for (const int layer : layers) layers_.emplace(layer, spec);
    activations_ = Activations(spec, budget);
    for (Rows* rows : activations_.all()) rows->Allocate();
    return absl::OkStatus();
  }

  absl::Status LoadMatrix(const WeightSource& source, MatrixId id) override {
    PackedMatrix& matrix = layers_.at(id.layer).of(id.role)[id.expert];
    staging_.resize(ShapeOf(spec_, id.role).elements() * SizeOf(matrix.dtype()));
    EXPERTD_RETURN_IF_ERROR(source.Read(id, matrix.dtype(), staging_));
    matrix.Pack(id.role, staging_.data(), threads_);
    return absl::OkStatus();
  }

  // Calls `work(t, segment, index within it)` for each token, in parallel.
  template <typename Work>
  void ForEachToken(const Work& work) {
    const int tokens = static_cast<int>(tokens_.size());
#pragma omp parallel for num_threads(threads_) if (tokens > 1)
    for (int t = 0; t < tokens; ++t) work(t, *tokens_[t].segment, tokens_[t].index);
  }

  void Ingest() {
    tokens_.clear();
    for (const Segment& segment : batch_->segments) {
      for (int i = 0; i < segment.tokens; ++i) tokens_.push_back({&segment, i});
    }
    const std::int64_t top_k = batch_->kind.top_k;
    ids_.resize(tokens_.size() * top_k);
    weights_.resize(ids_.size());
    ForEachToken([&](int t, const Segment& segment, std::int64_t index) {
      const std::span x(activations_.x[t], spec_.hidden_size);
      Convert(segment.input_type,
              segment.input + index * std::ssize(x) * SizeOf(segment.input_type), DType::kF32,
              x.data(), std::ssize(x));
      RoundTo(spec_.compute_type, x);
      if (!batch_->kind.caller_routes) return;
      std::copy_n(segment.ids + index * top_k, top_k, &ids_[t * top_k]);
      std::copy_n(segment.weights + index * top_k, top_k, &weights_[t * top_k]);
    });
  }

  void Route(const Layer& layer) {
    const std::array<int, 2> every_token = {0, static_cast<int>(tokens_.size())};
    Multiply(layer.router, every_token, activations_.logits, DType::kF32,
             [&](int t) { return activations_.x[t]; });
    const std::int64_t top_k = spec_.top_k;
    ForEachToken([&](int t, const Segment& segment, std::int64_t index) {
      ChooseRoutes(spec_, activations_.logits[t], &ids_[t * top_k], &weights_[t * top_k]);
      if (segment.ids == nullptr) return;
      std::copy_n(&ids_[t * top_k], top_k, segment.ids + index * top_k);
      std::copy_n(&weights_[t * top_k], top_k, segment.weights + index * top_k);
    });
  }

  // Applies matrices[m] to rows first_row[m] up to first_row[m + 1], and rounds to `rounding`.
  template <typename InputOfRow>
  void Multiply(const std::vector<PackedMatrix>& matrices, std::span<const int> first_row,
                const Rows& out, DType rounding, const InputOfRow& input_of_row) {
    tasks_.clear();
    for (std::size_t m = 0; m < matrices.size(); ++m) {
      for (int row = first_row[m]; row < first_row[m + 1]; row += kRowsPerTask) {
        for (int panel = 0; panel < matrices[m].panels(); panel += kPanelsPerTask) {
          tasks_.push_back(
              {&matrices[m], row, std::min(kRowsPerTask, first_row[m + 1] - row), panel});
        }
      }
    }
#pragma omp parallel for num_threads(threads_) schedule(guided)
    for (const Task& task : tasks_) {
      const PackedMatrix& matrix = *task.matrix;
      std::array<const float*, kRowsPerTask> inputs;
      for (int r = 0; r < task.rows; ++r) inputs[r] = input_of_row(task.first_row + r);
      const int panels = std::min(kPanelsPerTask, matrix.panels() - task.first_panel);
      const std::int64_t width = matrix.outputs_per_panel();
      float* first = out[task.first_row] + task.first_panel * width;
      for (int p = 0; p < panels; ++p) {
        MultiplyPanel(matrix.panel(task.first_panel + p), std::span(inputs).first(task.rows),
                      matrix.gated(), first + p * width, out.stride());
      }
      for (int r = 0; r < task.rows; ++r) {
        RoundTo(rounding, std::span(first + r * out.stride(), panels * width));
      }
    }
  }

  void Finalize() {
    const int top_k = batch_->kind.top_k;
    ForEachToken([&](int t, const Segment& segment, std::int64_t index) {
      const std::span sum(activations_.x[t], spec_.hidden_size);  // The input is no longer needed.
      std::ranges::fill(sum, 0.0F);
      for (int slot = t * top_k; slot < (t + 1) * top_k; ++slot) {
        if (plan_.row_of_slot[slot] < 0) continue;
        const float* y = activations_.y[plan_.row_of_slot[slot]];
        const float weight = weights_[slot];
        for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += weight * y[i];
      }
      Convert(DType::kF32, sum.data(), segment.output_type,
              segment.output + index * std::ssize(sum) * SizeOf(segment.output_type),
              std::ssize(sum));
    });
  }

  int threads_;
  LayerSpec spec_;
  std::map<int, Layer> layers_;
  std::vector<std::byte> staging_;
  Activations activations_;
  const Batch* batch_ = nullptr;
  std::vector<Token> tokens_;
  std::vector<std::int32_t> ids_;  // [T, K]
  std::vector<float> weights_;     // [T, K]
  Plan plan_;
  std::vector<Task> tasks_;
};

}  // namespace

std::unique_ptr<Backend> CreateCpuBackend(int threads) {
  return std::make_unique<CpuBackend>(threads > 0 ? threads : AvailableCores());
}

}  // namespace expertd::cpu
