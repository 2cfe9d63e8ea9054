#include "server/engine/load_shedder.h"

#include "absl/strings/str_format.h"
#include "base/pushback.h"

namespace expertd {
namespace {

// Under overload, the part of its time that a call may wait. Its batch can then take as long again.
constexpr double kMostWait = 0.4;

}  // namespace

absl::Status LoadShedder::Admit(Job& job, const Batcher& batcher, Clock::time_point now) {
  const Request& request = job.request;
  if (request.deadline == Clock::time_point::max()) return absl::OkStatus();
  std::optional<Verdict> own;
  std::optional<Verdict>& verdict = request.is_named_piece() ? verdicts_[request.call_id] : own;
  if (!verdict || now >= verdict->valid_until) verdict = Judge(request, batcher, now);
  job.runs_even_if_late = verdict->device_was_idle;
  return verdict->status;
}

void LoadShedder::Observe(std::span<const Job> ended, Clock::time_point now) {
  for (const Job& job : ended) {
    if (absl::IsDeadlineExceeded(job.outcome.status))
      overload_.Prolong(job.outcome.queue_time, now);
  }
}

LoadShedder::Verdict LoadShedder::Judge(const Request& request, const Batcher& batcher,
                                        Clock::time_point now) {
  if (batcher.idle()) return {.device_was_idle = true};
  const Clock::duration time_left = request.deadline - now;
  const Batcher::Forecast forecast = batcher.Foresee(request, now);
  const bool late = forecast.wait + forecast.run > time_left;
  // A call that is too large for its own deadline says nothing of the load.
  if (late && forecast.run < forecast.wait) overload_.Prolong(time_left, now);
  const bool crowds = overload_.Includes(now) && forecast.wait > kMostWait * time_left &&
                      !forecast.band_is_underserved;
  if (!late && !crowds) return {};
  const auto pushback = std::chrono::ceil<std::chrono::milliseconds>(forecast.wait);
  const absl::Status refusal = absl::DeadlineExceededError(absl::StrFormat(
      "the server is overloaded: the call has %.1f ms left, and would wait %.1f ms and run %.1f ms",
      1e3 * Seconds(time_left), 1e3 * Seconds(forecast.wait), 1e3 * Seconds(forecast.run)));
  return {.status = WithPushback(refusal, pushback), .valid_until = now + pushback};
}

}  // namespace expertd
