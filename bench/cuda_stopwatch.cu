#include <cstring>
#include <vector>

#include "bench/stopwatch.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/launch.cuh"

namespace expertd {
namespace {

using gpu::Check;

constexpr int kEvictionBytes = 256 << 20;
constexpr int kEvictionThreads = 1024;

// Fills L2 with clean lines of zeros. Writing would leave write-backs for the timed kernels to pay.
__global__ void EvictKernel(uint4* zeros) {
  const uint4 value = zeros[blockIdx.x * kEvictionThreads + threadIdx.x];
  if ((value.x | value.y | value.z | value.w) != 0) zeros[0] = value;
}

class CudaStopwatch final : public Stopwatch {
 public:
  explicit CudaStopwatch(gpu::CudaBackend& backend)
      : backend_(backend), stream_(backend.stream()) {}

  absl::Status Add(const Batch& batch) override {
    const std::int64_t bytes =
        std::int64_t{backend_.PipelineFor(batch).input().row_bytes()} * batch.tokens();
    Call& call = calls_.emplace_back(Call{.batch = batch});
    EXPERTD_ASSIGN_OR_RETURN(call.x, gpu::AllocateDevice(bytes, stream_));
    EXPERTD_ASSIGN_OR_RETURN(call.output, gpu::AllocateDevice(bytes, stream_));
    EXPERTD_RETURN_IF_ERROR(PipelineOf(call).Ingest());
    expected_ = std::exchange(call.batch.segments.front().output.data, call.output.get());
    return Check(cudaStreamSynchronize(stream_), "to stage an input");
  }

  absl::StatusOr<double> Lap() override {
    if (!graph_) EXPERTD_RETURN_IF_ERROR(Prepare());
    const gpu::LaunchShape shape = {.grid = dim3(kEvictionBytes / sizeof(uint4) / kEvictionThreads),
                                    .threads = kEvictionThreads};
    gpu::Chain chain = {.stream = stream_};
    gpu::Launch(EvictKernel, shape, chain, reinterpret_cast<uint4*>(zeros_.get()));
    EXPERTD_RETURN_IF_ERROR(Check(chain.error, "to empty L2"));
    EXPERTD_RETURN_IF_ERROR(Check(cudaEventRecord(start_.get(), stream_), "to start timing"));
    EXPERTD_RETURN_IF_ERROR(Check(cudaGraphLaunch(graph_.get(), stream_), "to replay"));
    EXPERTD_RETURN_IF_ERROR(Check(cudaEventRecord(stop_.get(), stream_), "to stop timing"));
    EXPERTD_RETURN_IF_ERROR(Check(cudaStreamSynchronize(stream_), "while replaying"));
    float milliseconds = 0;
    EXPERTD_RETURN_IF_ERROR(
        Check(cudaEventElapsedTime(&milliseconds, start_.get(), stop_.get()), "to time"));
    return 1e3 * milliseconds / static_cast<double>(calls_.size());
  }

 private:
  struct Call {
    Batch batch;
    gpu::DeviceMemory x;
    gpu::DeviceMemory output;
  };

  gpu::Pipeline PipelineOf(const Call& call) const {
    gpu::Pipeline pipeline = backend_.PipelineFor(call.batch);
    pipeline.input().data = call.x.get();
    return pipeline;
  }

  absl::Status Prepare() {
    EXPERTD_ASSIGN_OR_RETURN(zeros_, gpu::AllocateDevice(kEvictionBytes, stream_));
    EXPERTD_ASSIGN_OR_RETURN(start_, gpu::CreateEvent());
    EXPERTD_ASSIGN_OR_RETURN(stop_, gpu::CreateEvent());
    EXPERTD_RETURN_IF_ERROR(
        Check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "to capture"));
    for (const Call& call : calls_) EXPERTD_RETURN_IF_ERROR(PipelineOf(call).Run(nullptr, nullptr));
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
    std::vector<std::byte> output(last.batch.segments.front().output.BytesOf(last.batch.tokens()));
    EXPERTD_RETURN_IF_ERROR(Check(cudaStreamSynchronize(stream_), "while replaying"));
    EXPERTD_RETURN_IF_ERROR(
        Check(cudaMemcpy(output.data(), last.output.get(), output.size(), cudaMemcpyDeviceToHost),
              "to read back"));
    if (std::memcmp(output.data(), expected_, output.size()) == 0) return absl::OkStatus();
    return absl::InternalError("the graph's output differs from the backend's");
  }

  gpu::CudaBackend& backend_;
  cudaStream_t stream_;
  std::vector<Call> calls_;
  const std::byte* expected_ = nullptr;
  gpu::DeviceMemory zeros_;
  gpu::Event start_;
  gpu::Event stop_;
  gpu::Owned<cudaGraphExec_t, cudaGraphExecDestroy> graph_;
};

}  // namespace

std::unique_ptr<Stopwatch> CreateCudaStopwatch(Backend& backend) {
  auto* cuda = dynamic_cast<gpu::CudaBackend*>(&backend);
  return cuda == nullptr ? nullptr : std::make_unique<CudaStopwatch>(*cuda);
}

}  // namespace expertd
