#include "server/metrics/metrics.h"

#include <prometheus/text_serializer.h>

#include <utility>

#include "base/size_band.h"

namespace expertd {
namespace {

constexpr auto kReasons = std::to_array<std::string_view>(
    {"overloaded", "queue_full", "loading", "draining", "device_lost", "invalid", "too_large",
     "not_held", "precondition"});

// Empty if the server did not refuse the call.
std::string_view RejectionOf(const CallReport& call) {
  switch (call.outcome.status.code()) {
    case absl::StatusCode::kUnavailable:
      if (call.engine == Engine::State::kServing) return "queue_full";
      return call.engine == Engine::State::kLoading ? "loading" : "draining";
    case absl::StatusCode::kDeadlineExceeded:
      return "overloaded";
    case absl::StatusCode::kInternal:
      return "device_lost";
    case absl::StatusCode::kInvalidArgument:
      return "invalid";
    case absl::StatusCode::kResourceExhausted:
      return "too_large";
    case absl::StatusCode::kNotFound:
      return "not_held";
    case absl::StatusCode::kFailedPrecondition:
      return "precondition";
    default:
      return {};
  }
}

std::vector<double> TimeBuckets() {
  return {25e-6, 50e-6, 100e-6, 250e-6, 500e-6, 1e-3, 2.5e-3, 5e-3, 0.01,
          0.025, 0.05,  0.1,    0.25,   0.5,    1,    2.5,    5,    10};
}

std::vector<double> PowersOfTwo(int largest) {
  std::vector<double> buckets;
  for (int bound = 1; bound <= largest; bound *= 2) buckets.push_back(bound);
  return buckets;
}

auto& Counters(prometheus::Registry& registry, const char* name, const char* help) {
  return prometheus::BuildCounter().Name(name).Help(help).Register(registry);
}

auto& Gauges(prometheus::Registry& registry, const char* name, const char* help) {
  return prometheus::BuildGauge().Name(name).Help(help).Register(registry);
}

auto& Histograms(prometheus::Registry& registry, const char* name, const char* help) {
  return prometheus::BuildHistogram().Name(name).Help(help).Register(registry);
}

}  // namespace

Metrics::Metrics(const Residency& residency, const Options& options)
    : options_(options),
      tokens_(Counters(registry_, "expertd_tokens_total", "Tokens of requests that succeeded.")
                  .Add({})),
      dropped_replies_(Counters(registry_, "expertd_dropped_replies_total",
                                "Replies that a caller left unread for too long.")
                           .Add({})),
      by_shared_memory_(Counters(registry_, "expertd_shared_memory_requests_total",
                                 "Requests that came through shared memory.")
                            .Add({})),
      busy_seconds_(Counters(registry_, "expertd_device_busy_seconds_total",
                             "Time during which a batch was on the device.")
                        .Add({})),
      batch_tokens_(Histograms(registry_, "expertd_batch_size_tokens", "Tokens in a batch.")
                        .Add({}, PowersOfTwo(BatchBudget::kMaxTokens))),
      batch_requests_(
          Histograms(registry_, "expertd_batch_size_requests", "Requests that shared a batch.")
              .Add({}, PowersOfTwo(1024))),
      experts_touched_(Histograms(registry_, "expertd_batch_experts_touched",
                                  "Routed experts whose weights a batch read.")
                           .Add({}, PowersOfTwo(kMaxExperts))) {
  AddCallMetrics();
  AddLayerMetrics(residency);
}

void Metrics::AddCallMetrics() {
  auto& requests = Counters(registry_, "expertd_requests_total", "Requests, by gRPC status.");
  for (int code = 0; code < kStatusCodes; ++code) {
    requests_[code] =
        &requests.Add({{"status", absl::StatusCodeToString(static_cast<absl::StatusCode>(code))}});
  }
  auto& rejections =
      Counters(registry_, "expertd_rejections_total", "Requests that the server refused.");
  for (const std::string_view reason : kReasons) {
    rejections_[reason] = &rejections.Add({{"reason", std::string(reason)}});
  }
  auto& request = Histograms(registry_, "expertd_request_duration_seconds",
                             "Time from a request's arrival until its reply is handed to gRPC.");
  auto& queue = Histograms(registry_, "expertd_queue_duration_seconds",
                           "Time that a request waited for the device.");
  auto& compute = Histograms(registry_, "expertd_compute_duration_seconds",
                             "Time that a request's batches took on the device.");
  for (const char* size : kSizeBandNames) {
    const prometheus::Labels labels = {{"tokens", size}};
    stages_.push_back({request.Add(labels, TimeBuckets()), queue.Add(labels, TimeBuckets()),
                       compute.Add(labels, TimeBuckets())});
  }
}

void Metrics::AddLayerMetrics(const Residency& residency) {
  auto& busy = Counters(registry_, "expertd_layer_busy_seconds_total",
                        "Time during which a layer's batches were on the device.");
  auto& batches = Counters(registry_, "expertd_layer_batches_total", "Batches of a layer.");
  auto& imbalance = Gauges(registry_, "expertd_expert_imbalance_ratio",
                           "Recent routes to a layer's busiest expert, over the mean.");
  auto& tokens = Counters(registry_, "expertd_expert_tokens_total", "Routes to an expert.");
  for (const auto& [number, formats] : residency.layers) {
    prometheus::Labels labels = {{"layer", std::to_string(number)}};
    Layer layer = {busy.Add(labels), batches.Add(labels), imbalance.Add(labels),
                   ExpertLoads(residency.experts.count)};
    for (int i = 0; i < residency.experts.count && options_.per_expert; ++i) {
      labels["expert"] = std::to_string(residency.experts.first + i);
      layer.expert_tokens.push_back(&tokens.Add(labels));
    }
    layers_.emplace(number, std::move(layer));
  }
}

void Metrics::AddGauge(const char* name, const char* help, std::function<std::int64_t()> read,
                       const prometheus::Labels& labels) {
  gauge_updates_.emplace_back(
      [gauge = &Gauges(registry_, name, help).Add(labels), read = std::move(read)] {
        gauge->Set(static_cast<double>(read()));
      });
}

void Metrics::RecordCall(const CallReport& call) {
  const Outcome& outcome = call.outcome;
  requests_[outcome.status.raw_code()]->Increment();
  if (call.by_shared_memory) by_shared_memory_.Increment();
  slow_calls_.Record(call);
  if (!outcome.status.ok()) {
    if (const auto reason = RejectionOf(call); !reason.empty()) rejections_.at(reason)->Increment();
    return;
  }
  const int tokens = call.request.whole.tokens;
  tokens_.Increment(tokens);
  const Stages& stages = stages_[SizeBandOf(tokens)];
  stages.request.Observe(Seconds(call.latency));
  stages.queue.Observe(Seconds(outcome.queue_time));
  stages.compute.Observe(Seconds(outcome.compute_time));
}

void Metrics::RecordBatch(const BatchReport& report) {
  busy_seconds_.Increment(Seconds(report.busy_time));
  batch_tokens_.Observe(report.batch.tokens());
  batch_requests_.Observe(static_cast<double>(report.batch.segments.size()));
  const MutexLock lock(loads_mutex_);
  Layer& layer = layers_.at(report.batch.kind.layer);
  layer.busy_seconds.Increment(Seconds(report.busy_time));
  layer.batches.Increment();
  experts_touched_.Observe(layer.loads.Add(report.rows_of_expert));
}

std::string Metrics::Scrape() {
  for (const auto& update : gauge_updates_) update();
  for (auto& [number, layer] : layers_) {
    const MutexLock lock(loads_mutex_);  // A layer at a time, since batches wait for it.
    layer.imbalance.Set(layer.loads.Imbalance());
    for (std::size_t expert = 0; prometheus::Counter* counter : layer.expert_tokens) {
      counter->Increment(static_cast<double>(layer.loads.totals()[expert++]) - counter->Value());
    }
  }
  return prometheus::TextSerializer().Serialize(registry_.Collect());
}

}  // namespace expertd
