// The server's Prometheus metrics, and its log of slow calls.
#pragma once

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/mutex.h"
#include "server/metrics/call_report.h"
#include "server/metrics/expert_loads.h"
#include "server/metrics/slow_call_log.h"

namespace expertd {

// Thread-safe.
class Metrics {
 public:
  struct Options {
    bool per_expert = false;
    Clock::duration slow_call = std::chrono::seconds(1);  // A slower one is logged.
  };

  Metrics(const Residency& residency, const Options& options);

  // `read` is called at each scrape. Add all gauges before the first.
  void AddGauge(const char* name, const char* help, std::function<std::int64_t()> read,
                const prometheus::Labels& labels = {});

  // One request, however it ended. Only those that succeeded enter the histograms.
  void RecordCall(const CallReport& call);

  void RecordDroppedReply() { dropped_replies_.Increment(); }

  void RecordBatch(const BatchReport& report);

  // In Prometheus's text format.
  std::string Scrape();

 private:
  static constexpr int kStatusCodes = 17;

  struct Stages {
    prometheus::Histogram& request;
    prometheus::Histogram& queue;
    prometheus::Histogram& compute;
  };

  struct Layer {
    prometheus::Counter& busy_seconds;
    prometheus::Counter& batches;
    prometheus::Gauge& imbalance;
    ExpertLoads loads;
    std::vector<prometheus::Counter*> expert_tokens;  // Empty unless asked for.
  };

  void AddCallMetrics();
  void AddLayerMetrics(const Residency& residency);

  const Options options_;
  prometheus::Registry registry_;
  prometheus::Counter& tokens_;
  prometheus::Counter& dropped_replies_;
  prometheus::Counter& by_shared_memory_;
  prometheus::Counter& busy_seconds_;
  prometheus::Histogram& batch_tokens_;
  prometheus::Histogram& batch_requests_;
  prometheus::Histogram& experts_touched_;
  std::array<prometheus::Counter*, kStatusCodes> requests_ = {};
  std::map<std::string_view, prometheus::Counter*> rejections_;
  std::vector<Stages> stages_;  // By size band.
  std::vector<std::function<void()>> gauge_updates_;

  Mutex loads_mutex_;  // Of each layer's `loads`. The map itself never changes.
  std::map<int, Layer> layers_;

  SlowCallLog slow_calls_{options_.slow_call};
};

}  // namespace expertd
