#include "server/metrics/metrics.h"

#include <prometheus/text_serializer.h>

#include <utility>
#include <vector>

namespace expertd {
namespace {

std::vector<double> TimeBuckets() {
  return {25e-6, 50e-6, 100e-6, 250e-6, 500e-6, 1e-3, 2.5e-3, 5e-3, 0.01,
          0.025, 0.05,  0.1,    0.25,   0.5,    1,    2.5,    5,    10};
}

std::vector<double> PowersOfTwo(int largest) {
  std::vector<double> buckets;
  for (int bound = 1; bound <= largest; bound *= 2) buckets.push_back(bound);
  return buckets;
}

prometheus::Histogram& AddHistogram(prometheus::Registry& registry, const char* name,
                                    const char* help, const std::vector<double>& buckets) {
  return prometheus::BuildHistogram().Name(name).Help(help).Register(registry).Add({}, buckets);
}

}  // namespace

Metrics::Metrics(std::function<std::int64_t()> queue_bytes)
    : read_queue_bytes_(std::move(queue_bytes)),
      queue_bytes_(prometheus::BuildGauge()
                       .Name("expertd_queue_bytes")
                       .Help("Memory held by calls that are queued, running or being answered.")
                       .Register(registry_)
                       .Add({})),
      latency_(AddHistogram(registry_, "expertd_request_duration_seconds",
                            "Time from a request's arrival until its reply is handed to gRPC.",
                            TimeBuckets())),
      queue_time_(AddHistogram(registry_, "expertd_queue_duration_seconds",
                               "Time that a request waited for the device.", TimeBuckets())),
      compute_time_(AddHistogram(registry_, "expertd_compute_duration_seconds",
                                 "Time that a request's batches took on the device.",
                                 TimeBuckets())),
      batch_tokens_(AddHistogram(registry_, "expertd_batch_size_tokens", "Tokens in a batch.",
                                 PowersOfTwo(BatchBudget::kMaxTokens))),
      batch_requests_(AddHistogram(registry_, "expertd_batch_size_requests",
                                   "Requests that shared a batch.", PowersOfTwo(1024))) {
  auto& family = prometheus::BuildCounter()
                     .Name("expertd_requests_total")
                     .Help("Calls to Forward, by gRPC status.")
                     .Register(registry_);
  for (int code = 0; code < kStatusCodes; ++code) {
    requests_[code] =
        &family.Add({{"status", absl::StatusCodeToString(static_cast<absl::StatusCode>(code))}});
  }
}

void Metrics::RecordCall(const Outcome& outcome, Clock::duration latency) {
  requests_[static_cast<int>(outcome.status.code())]->Increment();
  if (!outcome.status.ok()) return;
  latency_.Observe(Seconds(latency));
  queue_time_.Observe(Seconds(outcome.queue_time));
  compute_time_.Observe(Seconds(outcome.compute_time));
}

void Metrics::RecordBatch(const Batch& batch) {
  batch_tokens_.Observe(batch.tokens());
  batch_requests_.Observe(static_cast<double>(batch.segments.size()));
}

std::string Metrics::Scrape() const {
  queue_bytes_.Set(static_cast<double>(read_queue_bytes_()));
  return prometheus::TextSerializer().Serialize(registry_.Collect());
}

}  // namespace expertd
