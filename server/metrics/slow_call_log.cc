#include "server/metrics/slow_call_log.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

namespace expertd {

void SlowCallLog::Record(const CallReport& report) {
  const Request& request = report.request;
  Clock::duration latency = report.latency;
  if (request.is_named_piece()) {
    const Clock::time_point now = Clock::now();
    const MutexLock lock(mutex_);
    Progress& call = calls_[request.call_id];
    call.arrival = std::min(call.arrival, now - report.latency);
    latency = now - call.arrival;
    const bool failed = !report.outcome.status.ok();
    if (!failed) call.tokens_answered += request.whole.tokens;
    const bool ends_call = failed || call.tokens_answered >= request.call_tokens;
    if (!ends_call || latency <= threshold_ || std::exchange(call.logged, true)) return;
  }
  if (latency > threshold_) Log(report, latency);
}

void SlowCallLog::Log(const CallReport& last, Clock::duration latency) {
  constexpr auto kLeastBetweenLines = std::chrono::seconds(5);
  MutexLock lock(mutex_);
  if (Clock::now() < next_line_) {
    ++unlogged_;
    return;
  }
  next_line_ = Clock::now() + kLeastBetweenLines;
  const int unlogged = std::exchange(unlogged_, 0);
  lock.Unlock();
  const Outcome& outcome = last.outcome;
  spdlog::warn(
      "slow call from {}: layer {}, {} tokens, {} after {:.3f} ms (queue {:.3f} ms, compute {:.3f} "
      "ms, batch of {}), id {}; {} more since the last such line",
      last.peer, last.request.kind.layer, last.request.tokens_of_call(),
      absl::StatusCodeToString(outcome.status.code()), 1e3 * Seconds(latency),
      1e3 * Seconds(outcome.queue_time), 1e3 * Seconds(outcome.compute_time), outcome.batch_tokens,
      last.request.call_id, unlogged);
}

}  // namespace expertd
