// The server's Prometheus metrics.
#pragma once

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <array>
#include <cstdint>
#include <functional>
#include <string>

#include "kernels/backend.h"
#include "server/engine/request.h"

namespace expertd {

// Thread-safe.
class Metrics {
 public:
  // `queue_bytes` is asked at each scrape.
  explicit Metrics(std::function<std::int64_t()> queue_bytes);

  // One call to Forward, however it ended. Only those that succeeded enter the histograms.
  void RecordCall(const Outcome& outcome, Clock::duration latency);

  void RecordBatch(const Batch& batch);

  // In Prometheus's text format.
  std::string Scrape() const;

 private:
  static constexpr int kStatusCodes = 17;

  std::function<std::int64_t()> read_queue_bytes_;
  prometheus::Registry registry_;
  std::array<prometheus::Counter*, kStatusCodes> requests_ = {};
  prometheus::Gauge& queue_bytes_;
  prometheus::Histogram& latency_;
  prometheus::Histogram& queue_time_;
  prometheus::Histogram& compute_time_;
  prometheus::Histogram& batch_tokens_;
  prometheus::Histogram& batch_requests_;
};

}  // namespace expertd
