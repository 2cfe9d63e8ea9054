#include <cstring>
#include <vector>

#include "bench/gpu_timer.h"
#include "bench/stopwatch.h"
#include "kernels/cuda/cuda_backend.h"

namespace expertd {
namespace {

using gpu::Check;
using Stage = gpu::Pipeline::Stage;

constexpr int kEvictionBytes = 256 << 20;

class CudaStopwatch final : public Stopwatch {
 public:
  CudaStopwatch(gpu::CudaBackend& backend, Timed timed)
      : backend_(backend), stream_(backend.stream()), timed_(timed) {}

  absl::Status Add(const Batch& batch) override {
    const std::int64_t bytes =
        std::int64_t{backend_.PipelineFor(batch).input().row_bytes()} * batch.tokens();
    Call& call = calls_.emplace_back(Call{.batch = batch});
    EXPERTD_ASSIGN_OR_RETURN(call.x, gpu::AllocateDevice(bytes, stream_));
    EXPERTD_ASSIGN_OR_RETURN(call.output, gpu::AllocateDevice(bytes, stream_));
    EXPERTD_ASSIGN_OR_RETURN(call.row_scales,
                             gpu::AllocateDevice(batch.tokens() * SizeOf(DType::kF32), stream_));
    EXPERTD_RETURN_IF_ERROR(PipelineOf(call).Ingest());
    Segment& segment = call.batch.segments.front();
    expected_ = timed_ == Timed::kTopK ? segment.ids : segment.output;
    segment.output.data = call.output.get();
    return Check(cudaStreamSynchronize(stream_), "to stage an input");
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
    gpu::DeviceMemory row_scales;
    gpu::DeviceMemory output;
  };

  gpu::Pipeline PipelineOf(const Call& call) const {
    gpu::Pipeline pipeline = backend_.PipelineFor(call.batch);
    pipeline.input().data = call.x.get();
    pipeline.input().row_scales = reinterpret_cast<float*>(call.row_scales.get());
    return pipeline;
  }

  absl::Status Enqueue(const Call& call) const {
    if (timed_ == Timed::kLayer) return PipelineOf(call).Run({});
    return PipelineOf(call).RunAlone(timed_ == Timed::kTopK ? Stage::kTopK : Stage::kFinalize,
                                     reinterpret_cast<std::int32_t*>(call.output.get()));
  }

  absl::Status Prepare() {
    EXPERTD_ASSIGN_OR_RETURN(zeros_, gpu::AllocateDevice(kEvictionBytes, stream_));
    if (timed_ == Timed::kTopK)
      EXPERTD_RETURN_IF_ERROR(PipelineOf(calls_.back()).RunAlone(Stage::kRouter));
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
