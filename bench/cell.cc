#include "bench/cell.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <vector>

#include "base/status.h"
#include "bench/stopwatch.h"
#include "kernels/reference/compare.h"
#include "model/demo.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

constexpr std::size_t kLeastLaps = 5;
constexpr std::size_t kMostLaps = 31;
constexpr double kEnoughUs = 4e4;  // Of the laps' means, so a third of a second in all.

// Calls in a lap. With few tokens, time follows the experts touched, which vary from call to call.
constexpr int kCalls = 8;
constexpr int kFewTokens = 16;
constexpr int kCallsOfFewTokens = 32;

// The router's rows are nearly orthonormal, so adding b times row e to x adds about b to logit e.
absl::Status Skew(const WeightSource& source, int layer, double skew, std::span<float> x) {
  const LayerSpec& spec = source.spec();
  EXPERTD_ASSIGN_OR_RETURN(const auto router, source.ReadValues({layer, Role::kRouter}));
  std::vector<double> lean(spec.hidden_size);
  for (std::size_t i = 0; i < router.size(); ++i) {
    const std::size_t rank = i / lean.size() + 1;
    lean[i % lean.size()] +=
        skew * std::log(spec.num_experts / static_cast<double>(rank)) * router[i];
  }
  for (std::size_t i = 0; i < x.size(); ++i) x[i] += static_cast<float>(lean[i % lean.size()]);
  return absl::OkStatus();
}

absl::Status MakeInput(const WeightSource& source, const Batch& batch, int call, double skew) {
  const Segment& segment = batch.segments.front();
  const Rows& input = segment.input;
  const std::uint64_t seed = std::uint64_t{1000} * segment.tokens + call;
  const std::span bytes(input.data, input.BytesOf(segment.tokens));
  FillNormal(seed, 1, input.dtype, bytes);
  if (skew == 0) return absl::OkStatus();
  std::vector<float> x(std::int64_t{segment.tokens} * input.width);
  Convert(input.dtype, input.data, DType::kF32, x.data(), std::ssize(x));
  EXPERTD_RETURN_IF_ERROR(Skew(source, batch.kind.layer, skew, x));
  Convert(DType::kF32, x.data(), input.dtype, input.data, std::ssize(x));
  return absl::OkStatus();
}

// The reference is slow, so it sees the first and last rows.
absl::StatusOr<double> CheckRows(const WeightSource& source, const Batch& batch, bool on_gpu) {
  const Segment& segment = batch.segments.front();
  std::vector<float> x;
  std::vector<float> output;
  std::vector<std::int32_t> ids;
  for (const int t : std::set{0, segment.tokens - 1}) {
    const auto append = [&](std::vector<float>& values, const Rows& rows) {
      values.resize(values.size() + rows.width);
      Convert(rows.dtype, rows.Row(t), DType::kF32, &values[values.size() - rows.width],
              rows.width);
    };
    append(x, segment.input);
    append(output, segment.output);
    ids.insert(ids.end(), segment.ids.Row<std::int32_t>(t), segment.ids.Row<std::int32_t>(t + 1));
  }
  return reference::CompareLayer({source, batch.kind.layer}, x, ids, output, on_gpu);
}

absl::StatusOr<double> MedianLap(Stopwatch& stopwatch) {
  std::vector<double> laps;
  double total = 0;
  while (laps.size() < kLeastLaps || (laps.size() < kMostLaps && total < kEnoughUs)) {
    EXPERTD_ASSIGN_OR_RETURN(laps.emplace_back(), stopwatch.Lap());
    total += laps.back();
  }
  std::ranges::sort(laps);
  return laps[laps.size() / 2];
}

}  // namespace

absl::StatusOr<Cell> MeasureCell(Backend& backend, const WeightSource& source, int tokens,
                                 double skew, [[maybe_unused]] Timed timed) {
  const LayerSpec& spec = source.spec();
  std::unique_ptr<Stopwatch> stopwatch;
#ifdef EXPERTD_WITH_CUDA
  stopwatch = CreateCudaStopwatch(backend, timed);
#endif
  const bool on_gpu = stopwatch != nullptr;
  if (!on_gpu) stopwatch = CreateHostStopwatch(backend);

  Segment segment = {.tokens = tokens,
                     .input = {.dtype = spec.compute_type, .width = spec.hidden_size},
                     .output = {.dtype = spec.compute_type, .width = spec.hidden_size},
                     .ids = {.dtype = DType::kI32, .width = spec.top_k},
                     .weights = {.dtype = DType::kF32, .width = spec.top_k}};
  std::vector<HostMemory> memory;
  for (Rows* rows : segment.all_rows()) {
    if (rows->width == 0) continue;
    EXPERTD_ASSIGN_OR_RETURN(HostMemory allocated, backend.AllocateHost(rows->BytesOf(tokens)));
    rows->data = memory.emplace_back(std::move(allocated)).get();
  }
  Cell cell;
  Batch batch = {.kind = {.top_k = spec.top_k}, .segments = {segment}};
  int calls = on_gpu ? kCalls : static_cast<int>(source.layers().size());
  if (tokens <= kFewTokens) calls = kCallsOfFewTokens;
  for (int call = 0; call < calls; ++call) {
    batch.kind.layer = source.layers()[call % source.layers().size()];
    EXPERTD_RETURN_IF_ERROR(MakeInput(source, batch, call, skew));
    EXPERTD_RETURN_IF_ERROR(backend.Run(batch));
    EXPERTD_RETURN_IF_ERROR(stopwatch->Add(batch));
    std::vector<bool> touched(spec.num_experts);
    for (const auto* id = segment.ids.Row<std::int32_t>(0);
         id < segment.ids.Row<std::int32_t>(tokens); ++id) {
      touched[*id] = true;
    }
    cell.experts_touched += static_cast<double>(std::ranges::count(touched, true)) / calls;
  }
  EXPERTD_ASSIGN_OR_RETURN(cell.rel_err, CheckRows(source, batch, on_gpu));
  EXPERTD_ASSIGN_OR_RETURN(cell.us, MedianLap(*stopwatch));
  return cell;
}

}  // namespace expertd
