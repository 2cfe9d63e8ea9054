// Refuses calls that would miss their deadlines, before they cost the device anything. It has no
// thread, lock or clock: callers pass the time.
#pragma once

#include <optional>
#include <span>

#include "absl/status/status.h"
#include "base/overload_period.h"
#include "server/engine/batcher.h"
#include "server/engine/recent_calls.h"

namespace expertd {

// A call is refused if the batcher's forecast ends after its deadline. That alone would keep the
// queue as long as the deadlines, where any error of the forecast wastes work and only the smallest
// calls find room. So for a while after such a refusal the server counts as overloaded, and also
// refuses calls that would wait for much of their time, whatever their size. A size band that has
// less than its share of the queue is spared that.
//
// An idle device takes any call, which also keeps the forecasts fresh. The first piece of a call to
// arrive decides for all.
class LoadShedder {
 public:
  // DEADLINE_EXCEEDED with a pushback, or OK. Sets `job.runs_even_if_late`.
  absl::Status Admit(Job& job, const Batcher& batcher, Clock::time_point now);

  // Takes the jobs that the batcher has ended. Those that ran out of time show an overload too.
  void Observe(std::span<const Job> ended, Clock::time_point now);

 private:
  struct Verdict {
    absl::Status status;
    bool device_was_idle = false;
    Clock::time_point valid_until = Clock::time_point::max();
  };

  Verdict Judge(const Request& request, const Batcher& batcher, Clock::time_point now);

  OverloadPeriod overload_;
  RecentCalls<std::optional<Verdict>> verdicts_;
};

}  // namespace expertd
