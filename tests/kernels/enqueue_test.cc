// gpu::Enqueue, as a caller with its own stream and device tensors uses it.
#include "kernels/cuda/backend/cuda_backend.h"
#include "kernels/cuda/layer.h"
#include "tests/kernels/loaded_layer.h"

namespace expertd::gpu {
namespace {

constexpr int kTokens = 40;

class Enqueued : public DeviceTest {
 protected:
  // Captures a batch whose input lies on the device, `stride` apart, and replays it twice.
  static std::vector<float> Replay(const CudaBackend& backend, std::span<const float> x,
                                   DType dtype, int stride) {
    const LayerWeights& weights = backend.weights(0);
    const int width = weights.spec.hidden_size;
    const int tokens = static_cast<int>(x.size()) / width;
    std::vector<std::byte> padded(SizeOf(dtype) * tokens * stride);
    for (std::int64_t t = 0; t < tokens; ++t) {
      Convert(DType::kF32, &x[t * width], dtype, &padded[t * stride * SizeOf(dtype)], width);
    }
    const Stream stream = CreateStream().value();
    const DeviceMemory input = AllocateDevice(std::ssize(padded), stream.get()).value();
    cudaMemcpyAsync(input.get(), padded.data(), padded.size(), cudaMemcpyDefault, stream.get());
    const HostMemory output = AllocatePinned(std::ssize(std::as_bytes(x))).value();
    const Batch batch = {.kind = {.top_k = weights.spec.top_k},
                         .segments = {{.tokens = tokens,
                                       .input = {input.get(), dtype, width},
                                       .output = {output.get(), DType::kF32, width}}}};

    cudaGraph_t graph = nullptr;
    cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeGlobal);
    EXPECT_THAT(Enqueue(weights, backend.workspace(),
                        {.batch = batch, .device_input_stride = stride}, stream.get()),
                IsOk());
    EXPECT_EQ(cudaStreamEndCapture(stream.get(), &graph), cudaSuccess);
    const Owned<cudaGraph_t, cudaGraphDestroy> graph_owner(graph);
    cudaGraphExec_t executable = nullptr;
    EXPECT_EQ(cudaGraphInstantiate(&executable, graph), cudaSuccess);
    const Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_owner(executable);
    for (int replay = 0; replay < 2; ++replay) cudaGraphLaunch(executable, stream.get());
    EXPECT_EQ(cudaStreamSynchronize(stream.get()), cudaSuccess);
    const auto* values = reinterpret_cast<const float*>(output.get());
    return {values, values + x.size()};
  }
};
EXPERTD_ON_DEVICES(Enqueued, "cuda");

// Only BF16 rows at the kernels' own stride are read in place.
TEST_P(Enqueued, AGraphOverDeviceRowsOfAnyStrideGivesTheBackendsBits) {
  for (const Format format : kFormats) {
    LayerSpec spec = kBlockedSpec;
    spec.shared_width = 96;
    spec.shared_gated = true;
    if (format == Format::kF16) spec.compute_type = DType::kF16;
    std::unique_ptr<CudaBackend> owned = CudaBackend::Create().value();
    const CudaBackend& backend = *owned;
    LoadedLayer layer(std::move(owned), spec, kTokens, format);
    for (const int tokens : {3, kTokens}) {
      const std::vector<float> x = RandomTokens(spec, tokens, 1);
      const std::vector<float> expected = layer.Run(x).output;
      layer.Run(RandomTokens(spec, tokens, 2));  // So that the workspace no longer holds x.
      for (const DType dtype : {spec.compute_type, DType::kF32}) {
        for (const int stride : {StrideOf(spec.hidden_size), spec.hidden_size, 1001}) {
          EXPECT_TRUE(SameBits(Replay(backend, x, dtype, stride), expected))
              << FormatName(format) << ", " << tokens << " rows of " << NameOf(dtype) << ", "
              << stride << " apart";
        }
      }
    }
  }
}

}  // namespace
}  // namespace expertd::gpu
