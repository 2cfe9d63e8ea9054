// Times what the metrics add to a call that has a batch to itself.
#include <iostream>
#include <vector>

#include "model/demo.h"
#include "server/metrics/metrics.h"

int main() {
  using namespace expertd;  // NOLINT(google-build-using-namespace)
  constexpr int kLayers = 48;
  constexpr int kCalls = 1'000'000;
  const auto weights = CreateDemoWeights(kQwen3Spec, kLayers);
  Metrics metrics(Residency(*weights, weights->layers(), 1), {.per_expert = true});
  std::vector<int> rows_of_expert(kQwen3Spec.num_experts);
  for (int slot = 0; slot < 64; ++slot) ++rows_of_expert[slot * slot % kQwen3Spec.num_experts];
  const Request request = {.whole = {.tokens = 8}};
  const Outcome outcome = {.compute_time = std::chrono::microseconds(180)};
  Batch batch = {.segments = {request.whole}};

  const Clock::time_point start = Clock::now();
  for (int call = 0; call < kCalls; ++call) {
    batch.kind.layer = call % kLayers;
    metrics.RecordBatch({batch, outcome.compute_time, rows_of_expert});
    metrics.RecordCall({request, outcome, outcome.compute_time});
  }
  std::cout << Seconds(Clock::now() - start) / kCalls * 1e6 << " µs a call\n";
}
