#include <cstring>
#include <vector>

#include "bench/gpu_timer.h"
#include "bench/stopwatch.h"
#include "kernels/cuda/backend/cuda_backend.h"
#include "kernels/cuda/layer.h"
#include "kernels/cuda/params.h"
#include "kernels/cuda/routing/routing.h"
#include "kernels/cuda/rows/rows.h"

namespace expertd {
namespace {

using gpu::Check;

constexpr int kEvictionBytes = 256 << 20;

class CudaStopwatch final : public Stopwatch {
 public:
  CudaStopwatch(gpu::CudaBackend& backend, Timed timed)
      : backend_(backend), stream_(backend.stream()), timed_(timed) {}

  absl::Status Add(const Batch& batch) override {
    Call& call = calls_.emplace_back(Call{.batch = batch});
    Segment& segment = call.batch.segments.front();
    const std::int64_t dense_bytes = segment.input.BytesOf(1);
    const std::int64_t padded_bytes =
        gpu::StrideOf(segment.input.width) * SizeOf(segment.input.dtype);
    const std::int64_t bytes = padded_bytes * segment.tokens;
    EXPERTD_ASSIGN_OR_RETURN(call.x, gpu::AllocateDevice(bytes, stream_));
    EXPERTD_ASSIGN_OR_RETURN(call.output, gpu::AllocateDevice(bytes, stream_));
    EXPERTD_RETURN_IF_ERROR(
        Check(cudaMemcpy2DAsync(call.x.get(), padded_bytes, segment.input.data, dense_bytes,
                                dense_bytes, segment.tokens, cudaMemcpyDefault, stream_),
              "to copy an input"));
    expected_ = timed_ == Timed::kTopK ? segment.ids : segment.output;
    segment.input.data = call.x.get();
    segment.output.data = call.output.get();
    return Check(cudaStreamSynchronize(stream_), "to copy an input");
  }

  absl::StatusOr<double> Lap() override {
    if (!graph_) EXPERTD_RETURN_IF_ERROR(Prepare());
    EXPERTD_RETURN_IF_ERROR(Check(ReadZeros(zeros_.get(), kEvictionBytes, stream_), "to empty L2"));
    EXPERTD_ASSIGN_OR_RETURN(const double us, TimeOnGpu(stream_, [&] {
                               return cudaGraphLaunch(graph_.get(), stream_);
                             }));
    return us / static_cast<double>(calls_.size());
  }

 private:
  struct Call {
    Batch batch;
    gpu::DeviceMemory x;
    gpu::DeviceMemory output;
  };

  absl::Status Enqueue(const Call& call) const {
    const gpu::LayerWeights& weights = backend_.weights(call.batch.kind.layer);
    if (timed_ != Timed::kLayer) return EnqueueOneKernel(call);
    const gpu::LayerTensors tensors = {
        .batch = call.batch, .device_input_stride = gpu::StrideOf(weights.spec.hidden_size)};
    return gpu::Enqueue(weights, backend_.workspace(), tensors, stream_);
  }

  // Unlike a whole batch of few tokens, it keeps its logits in the workspace.
  gpu::BatchParams ParamsOfOneKernel(const Call& call) const {
    const gpu::Workspace& workspace = backend_.workspace();
    gpu::BatchParams params =
        gpu::ParamsFor(backend_.weights(call.batch.kind.layer), workspace, call.batch, {});
    params.logits = workspace.logits;
    return params;
  }

  // Repeats one kernel on what the backend's last batch left in the workspace.
  absl::Status EnqueueOneKernel(const Call& call) const {
    gpu::BatchParams params = ParamsOfOneKernel(call);
    gpu::LaunchChain chain = NewChain();
    if (timed_ == Timed::kTopK) {
      params.routes = {reinterpret_cast<std::int32_t*>(call.output.get()), params.plan.weights};
      params.held = {};  // So that no slot is counted, which belongs to the sort.
      gpu::LaunchTopK(params, chain);
    } else {
      const Rows& output = call.batch.segments.front().output;
      gpu::RowMap map = gpu::RowMap::Of({output.data, output.width, output.dtype}, params.tokens);
      map.stride = output.width;
      const gpu::Sum sum = {.rows = backend_.workspace().y, .routed = true, .ends_batch = true};
      gpu::LaunchFinalize(params, sum, map, chain);
    }
    return Check(chain.error, "to run a kernel");
  }

  absl::Status ComputeLastLogits() const {
    gpu::LaunchChain chain = NewChain();
    gpu::LaunchRouter(ParamsOfOneKernel(calls_.back()), backend_.workspace().x.plain, nullptr,
                      chain);
    return Check(chain.error, "to run the router");
  }

  gpu::LaunchChain NewChain() const { return {stream_, backend_.workspace().sm_count}; }

  absl::Status Prepare() {
    EXPERTD_ASSIGN_OR_RETURN(zeros_, gpu::AllocateDevice(kEvictionBytes, stream_));
    if (timed_ == Timed::kTopK) EXPERTD_RETURN_IF_ERROR(ComputeLastLogits());
    EXPERTD_RETURN_IF_ERROR(
        Check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "to capture"));
    for (const Call& call : calls_) EXPERTD_RETURN_IF_ERROR(Enqueue(call));
    cudaGraph_t captured = nullptr;
    EXPERTD_RETURN_IF_ERROR(Check(cudaStreamEndCapture(stream_, &captured), "to capture"));
    const gpu::Owned<cudaGraph_t, cudaGraphDestroy> owner(captured);
    cudaGraphExec_t graph = nullptr;
    EXPERTD_RETURN_IF_ERROR(Check(cudaGraphInstantiate(&graph, captured), "to build the graph"));
    graph_.reset(graph);
    EXPERTD_RETURN_IF_ERROR(Check(cudaGraphLaunch(graph, stream_), "to replay"));
    return CheckLastOutput();
  }

  // What is timed must give the very bits that the served path gave.
  absl::Status CheckLastOutput() {
    const Call& last = calls_.back();
    std::vector<std::byte> output(expected_.BytesOf(last.batch.tokens()));
    EXPERTD_RETURN_IF_ERROR(Check(cudaStreamSynchronize(stream_), "while replaying"));
    EXPERTD_RETURN_IF_ERROR(
        Check(cudaMemcpy(output.data(), last.output.get(), output.size(), cudaMemcpyDeviceToHost),
              "to read back"));
    if (std::memcmp(output.data(), expected_.data, output.size()) == 0) return absl::OkStatus();
    return absl::InternalError("the graph's output differs from the backend's");
  }

  gpu::CudaBackend& backend_;
  cudaStream_t stream_;
  Timed timed_;
  std::vector<Call> calls_;
  Rows expected_;
  gpu::DeviceMemory zeros_;
  gpu::Owned<cudaGraphExec_t, cudaGraphExecDestroy> graph_;
};

}  // namespace

std::unique_ptr<Stopwatch> CreateCudaStopwatch(Backend& backend, Timed timed) {
  auto* cuda = dynamic_cast<gpu::CudaBackend*>(&backend);
  return cuda == nullptr ? nullptr : std::make_unique<CudaStopwatch>(*cuda, timed);
}

}  // namespace expertd
