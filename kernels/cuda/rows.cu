// The stages that make rows ready for a product: ingest, and the work on whole rows.
#include "kernels/activation.h"
#include "kernels/cuda/elements.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/row_map.cuh"
#include "kernels/row_scale.h"

namespace expertd::gpu {
namespace {

constexpr int kIngestThreads = 128;

// Zeros past the row's end.
__device__ FloatRun LoadInputRun(const RowMap& inputs, const MappedRow& row, int column) {
  const int count = inputs.width - column;
  if (row.part.dtype != DType::kF8E4M3) {
    return LoadRun(row.part.data, row.part.dtype, row.first + column, count);
  }
  if (count <= 0) return {};
  const auto* codes = reinterpret_cast<const __nv_fp8_e4m3*>(row.part.data);
  const float scale =
      row.part.scales[(row.token - row.part.first_token) * CeilDiv(inputs.width, kFp8Group) +
                      column / kFp8Group];
  FloatRun run = LoadPacket(codes + row.first + column, count).As<float>();
  for (float& value : run.at) value *= scale;
  return run;
}

// A thread has one run of one token.
__global__ void IngestKernel(const __grid_constant__ RowMap inputs, void* target, DType dtype,
                             int stride) {
  AwaitPreviousKernel();
  const MappedRow row(inputs);
  const int column = (blockIdx.y * kIngestThreads + threadIdx.x) * kRun;
  if (column >= stride) return;
  StoreRun(LoadInputRun(inputs, row, column), target, dtype,
           std::int64_t{row.token} * stride + column, kRun);
}

constexpr int kMostScaleThreads = 512;

// A block has one row. A thread keeps its first run in registers, and reads any others twice.
__global__ void __launch_bounds__(kMostScaleThreads)
    ScaleRowsKernel(const __grid_constant__ RowMap inputs, Matrix target) {
  __shared__ float warp_maxima[kMostScaleThreads / kWarpSize];
  ReleaseNextKernel();
  const MappedRow row(inputs);
  const int stride = StrideOf(target.width);
  const int first_column = threadIdx.x * kRun;
  const int column_step = blockDim.x * kRun;
  AwaitPreviousKernel();
  const FloatRun first_run = LoadInputRun(inputs, row, first_column);
  const auto run_at = [&](int column) {
    return column == first_column ? first_run : LoadInputRun(inputs, row, column);
  };

  float largest = 0;
  for (int column = first_column; column < stride; column += column_step) {
    for (const float value : run_at(column).at) largest = fmaxf(largest, fabsf(value));
  }
  largest = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(largest)));
  if (threadIdx.x % kWarpSize == 0) warp_maxima[threadIdx.x / kWarpSize] = largest;
  __syncthreads();
  for (int warp = 0; warp < blockDim.x / kWarpSize; ++warp) {
    largest = fmaxf(largest, warp_maxima[warp]);
  }

  const RowScale scale(largest);
  if (threadIdx.x == 0) target.row_scales[row.token] = scale.value;
  for (int column = first_column; column < stride; column += column_step) {
    FloatRun run = run_at(column);
    for (float& value : run.at) value *= scale.inverse;
    StoreRun(run, target.data, DType::kF16, std::int64_t{row.token} * stride + column, kRun);
  }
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
      FloatRun own = run.template As<float>();
      if constexpr (std::is_same_v<Element, __half>) {
        for (float& value : own.at) value *= work.rows.row_scales[blockIdx.x];
      }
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

void LaunchScaleRows(const RowMap& inputs, const Matrix& target, Chain& chain) {
  const int threads = RoundUp(StrideOf(target.width) / kRun, kWarpSize);
  Launch(ScaleRowsKernel, {dim3(TokensOf(inputs)), std::min(threads, int{kMostScaleThreads})},
         chain, inputs, target);
}

void LaunchRowWork(const RowWork& work, int tokens, Chain& chain) {
  const int threads = RoundUp(StrideOf(work.rows.width) / kRun / kRunsPerThread, kWarpSize);
  const auto kernel = work.rows.dtype == DType::kF16   ? RowKernel<__half>
                      : work.rows.dtype == DType::kF32 ? RowKernel<float>
                                                       : RowKernel<__nv_bfloat16>;
  Launch(kernel, {dim3(tokens), threads}, chain, work);
}

}  // namespace expertd::gpu
