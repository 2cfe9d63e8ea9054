// The stages that make rows ready for a product: ingest, and the work on whole rows.
#include "kernels/activation.h"
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/row_map.cuh"

namespace expertd::gpu {
namespace {

constexpr int kIngestThreads = 128;

// A thread has one run of one token.
__global__ void IngestKernel(const __grid_constant__ RowMap inputs, void* target, DType dtype,
                             int stride) {
  AwaitPreviousKernel();
  const MappedRow row(inputs);
  const int column = (blockIdx.y * kIngestThreads + threadIdx.x) * kRun;
  const int count = inputs.width - column;
  if (column >= stride) return;
  FloatRun run = {};
  if (row.part.dtype != DType::kF8E4M3) {
    run = LoadRun(row.part.data, row.part.dtype, row.first + column, count);
  } else if (count > 0) {
    const auto* codes = reinterpret_cast<const __nv_fp8_e4m3*>(row.part.data);
    const float scale =
        row.part.scales[(row.token - row.part.first_token) * CeilDiv(inputs.width, kFp8Group) +
                        column / kFp8Group];
    run = LoadPacket(codes + row.first + column, count).As<float>();
    for (float& value : run.at) value *= scale;
  }
  StoreRun(run, target, dtype, std::int64_t{row.token} * stride + column, kRun);
}

// A block has one row, in registers. Its size depends on the row's width alone, and so do the sums.
constexpr int kRunsPerThread = 4;
constexpr int kMostRowThreads = kMaxHiddenSize / kRun / kRunsPerThread;

__device__ float BlockSum(float value) {
  __shared__ float warps[kMostRowThreads / kWarpSize];
  value = WarpSum(value);
  __syncthreads();
  if (threadIdx.x % kWarpSize == 0) warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  const int lane = threadIdx.x % kWarpSize;
  return WarpSum(lane < blockDim.x / kWarpSize ? warps[lane] : 0);
}

// Sixteen neighbouring lanes have one group.
__device__ void Quantize(FloatRun run, const Matrix& target, std::int64_t index, bool exists) {
  float largest = 0;
  for (const float value : run.at) largest = fmaxf(largest, fabsf(value));
#pragma unroll
  for (int distance = 1; distance < kFp8Group / kRun; distance *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  if (!exists) return;
  const Fp8Scale scale(largest);
  for (float& value : run.at) value *= scale.inverse;
  *reinterpret_cast<Packet<__nv_fp8_e4m3, kRun>*>(target.data + index) = run.As<__nv_fp8_e4m3>();
  if (index % kFp8Group == 0) target.scales[index / kFp8Group] = scale.value;
}

template <typename Element>
__global__ void __launch_bounds__(kMostRowThreads) RowKernel(const __grid_constant__ RowWork work) {
  using Run = Packet<Element, kRun>;
  ReleaseNextKernel();
  AwaitPreviousKernel();
  const int width = work.rows.width;
  const int stride = StrideOf(width);
  const std::int64_t first = std::int64_t{blockIdx.x} * stride;
  Run* row = reinterpret_cast<Run*>(work.rows.data) + first / kRun;
  Run runs[kRunsPerThread];
  // Calls `visit(run, column)`.
  const auto for_each_run = [&](const auto& visit) {
#pragma unroll
    for (int i = 0; i < kRunsPerThread; ++i) visit(runs[i], (i * blockDim.x + threadIdx.x) * kRun);
  };
  const auto dot = [&](const float* vector) {  // With itself if there is no other.
    float sum = 0;
    for_each_run([&](const Run& run, int column) {
      const FloatRun own = run.template As<float>();
      const FloatRun other = vector == nullptr ? own : LoadPacket(vector + column, width - column);
#pragma unroll
      for (int c = 0; c < kRun; ++c) sum = fmaf(own.at[c], other.at[c], sum);
    });
    return BlockSum(sum);
  };
  for_each_run([&](Run& run, int column) { run = column < stride ? row[column / kRun] : Run{}; });

  if (work.norm.enabled) {
    const float factor = rsqrtf(dot(nullptr) / static_cast<float>(width) + work.norm.epsilon);
    if (work.inverse_rms != nullptr) {
      if (threadIdx.x == 0) work.inverse_rms[blockIdx.x] = factor;
    } else {
      for_each_run([&](Run& run, int column) {
        FloatRun values = run.template As<float>();
        for (float& value : values.at) value *= factor;
        if (work.gain != nullptr)
          MultiplyRun(values, LoadPacket(work.gain + column, width - column));
        run = values.As<Element>();
        if (column < stride) row[column / kRun] = run;
      });
    }
  }
  if (work.gates != nullptr) {
    const float logit = dot(work.gate_weights);
    if (threadIdx.x == 0) work.gates[blockIdx.x] = TimesSigmoid(1, logit);
  }
  if (work.quantized.data == nullptr) return;
  for_each_run([&](const Run& run, int column) {
    if (column / (kWarpSize * kRun) * (kWarpSize * kRun) >= stride) return;  // The whole warp.
    Quantize(run.template As<float>(), work.quantized, first + column, column < stride);
  });
}

}  // namespace

void LaunchIngest(const RowMap& inputs, void* target, DType dtype, int stride, Chain& chain) {
  const dim3 grid(TokensOf(inputs), CeilDiv(stride, kIngestThreads * kRun));
  Launch(IngestKernel, {grid, kIngestThreads}, chain, inputs, target, dtype, stride);
}

void LaunchRowWork(const RowWork& work, int tokens, Chain& chain) {
  const int threads = RoundUp(StrideOf(work.rows.width) / kRun / kRunsPerThread, kWarpSize);
  const auto kernel =
      work.compute_type == DType::kF16 ? RowKernel<__half> : RowKernel<__nv_bfloat16>;
  Launch(kernel, {dim3(tokens), threads}, chain, work);
}

}  // namespace expertd::gpu
