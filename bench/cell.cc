#include "bench/cell.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <vector>

#include "base/status.h"
#include "bench/stopwatch.h"
#include "kernels/reference/compare.h"
#include "server/checkpoint/demo.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

constexpr std::size_t kMostLaps = 31;
constexpr double kEnoughUs = 1e5;  // Of the laps' means, so about a second in all for eight layers.

// The router's rows are nearly orthonormal, so adding b times row e to x adds about b to logit e.
absl::Status Skew(const WeightSource& source, int layer, double skew, std::span<float> x) {
  const LayerSpec& spec = source.spec();
  std::vector<float> router(ShapeOf(spec, Role::kRouter).elements());
  EXPERTD_RETURN_IF_ERROR(
      source.Read({layer, Role::kRouter}, DType::kF32, std::as_writable_bytes(std::span(router))));
  std::vector<double> lean(spec.hidden_size);
  for (std::size_t i = 0; i < router.size(); ++i) {
    const std::size_t rank = i / lean.size() + 1;
    lean[i % lean.size()] +=
        skew * std::log(spec.num_experts / static_cast<double>(rank)) * router[i];
  }
  for (std::size_t i = 0; i < x.size(); ++i) x[i] += static_cast<float>(lean[i % lean.size()]);
  return absl::OkStatus();
}

absl::Status MakeInput(const WeightSource& source, int layer, int tokens, double skew,
                       std::byte* out) {
  std::vector<float> x(std::int64_t{tokens} * source.spec().hidden_size);
  FillNormal(std::uint64_t{1000} * tokens + layer, 1, DType::kF32,
             std::as_writable_bytes(std::span(x)));
  if (skew != 0) EXPERTD_RETURN_IF_ERROR(Skew(source, layer, skew, x));
  Convert(DType::kF32, x.data(), source.spec().compute_type, out, std::ssize(x));
  return absl::OkStatus();
}

// The reference is slow, so it sees the first, middle and last rows.
absl::StatusOr<double> CheckRows(const WeightSource& source, const Batch& batch) {
  const Segment& segment = batch.segments.front();
  const std::int64_t hidden = source.spec().hidden_size;
  const std::int64_t top_k = source.spec().top_k;
  std::vector<float> x;
  std::vector<float> output;
  std::vector<std::int32_t> ids;
  for (const int t : std::set{0, segment.tokens / 2, segment.tokens - 1}) {
    const auto append = [&](std::vector<float>& rows, const std::byte* from) {
      rows.resize(rows.size() + hidden);
      Convert(segment.input_type, from + t * hidden * SizeOf(segment.input_type), DType::kF32,
              &rows[rows.size() - hidden], hidden);
    };
    append(x, segment.input);
    append(output, segment.output);
    ids.insert(ids.end(), segment.ids + t * top_k, segment.ids + (t + 1) * top_k);
  }
  return reference::CompareLayer(source, batch.kind.layer, x, ids, output);
}

absl::StatusOr<double> MedianLap(Stopwatch& stopwatch) {
  std::vector<double> laps;
  for (double total = 0; laps.size() < kMostLaps && total < kEnoughUs; total += laps.back()) {
    EXPERTD_ASSIGN_OR_RETURN(laps.emplace_back(), stopwatch.Lap());
  }
  std::ranges::sort(laps);
  return laps[laps.size() / 2];
}

}  // namespace

absl::StatusOr<Cell> MeasureCell(Backend& backend, const WeightSource& source, int tokens,
                                 double skew) {
  const LayerSpec& spec = source.spec();
  std::unique_ptr<Stopwatch> stopwatch;
#ifdef EXPERTD_WITH_CUDA
  stopwatch = CreateCudaStopwatch(backend, spec);
#endif
  if (!stopwatch) stopwatch = CreateHostStopwatch(backend, spec);

  const std::int64_t bytes = SizeOf(spec.compute_type) * tokens * spec.hidden_size;
  const std::int64_t slots = std::int64_t{tokens} * spec.top_k;
  EXPERTD_ASSIGN_OR_RETURN(const HostMemory input, backend.AllocateHost(bytes));
  EXPERTD_ASSIGN_OR_RETURN(const HostMemory output, backend.AllocateHost(bytes));
  EXPERTD_ASSIGN_OR_RETURN(const HostMemory ids, backend.AllocateHost(slots * SizeOf(DType::kI32)));
  EXPERTD_ASSIGN_OR_RETURN(const HostMemory weights,
                           backend.AllocateHost(slots * SizeOf(DType::kF32)));
  const Segment segment = {.tokens = tokens,
                           .input_type = spec.compute_type,
                           .input = input.get(),
                           .output_type = spec.compute_type,
                           .output = output.get(),
                           .ids = reinterpret_cast<std::int32_t*>(ids.get()),
                           .weights = reinterpret_cast<float*>(weights.get())};
  Cell cell;
  Batch batch = {.kind = {.top_k = spec.top_k}, .segments = {segment}};
  for (const int layer : source.layers()) {
    batch.kind.layer = layer;
    EXPERTD_RETURN_IF_ERROR(MakeInput(source, layer, tokens, skew, input.get()));
    EXPERTD_RETURN_IF_ERROR(backend.Run(batch));
    EXPERTD_RETURN_IF_ERROR(stopwatch->Add(batch));
    cell.experts_touched += static_cast<double>(std::set(segment.ids, segment.ids + slots).size()) /
                            static_cast<double>(source.layers().size());
  }
  EXPERTD_ASSIGN_OR_RETURN(cell.rel_err, CheckRows(source, batch));
  EXPERTD_ASSIGN_OR_RETURN(cell.us, MedianLap(*stopwatch));
  return cell;
}

}  // namespace expertd
