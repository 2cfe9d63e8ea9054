// Keeps an overload's backlog in the client, as calls that have not begun. Shedding one of those
// wastes nothing.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>

#include "base/mutex.h"
#include "base/overload_period.h"
#include "client/overload/call_limit.h"

namespace expertd {

// The calls of one size band that wait for room under a CallLimit, in order. One is shed once it
// has too little time left. For a while after that, all are shed sooner, so that those that do
// start have most of their time. Thread-safe. It must be owned by a shared_ptr.
class Throttle : public std::enable_shared_from_this<Throttle> {
 public:
  using Flight = CallLimit::Flight;
  // Given a flight, which must be finished, or nothing if the call is shed.
  using Proceed = std::function<void(std::optional<Flight>)>;

  // A flight, if there is room now and no call waits.
  std::optional<Flight> TryStart(Clock::time_point deadline);

  // Calls `proceed` once, on the client's loop.
  void Enqueue(Clock::time_point deadline, Proceed proceed);

  void Finish(const Flight& flight, CallLimit::End end);

 private:
  struct Waiting {
    Clock::time_point since;
    Clock::time_point deadline;
    Proceed proceed;
  };

  void Advance() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool ShouldShed(const Waiting& call, Clock::time_point now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  CallLimit limit_ ABSL_GUARDED_BY(mutex_);
  std::deque<Waiting> waiting_ ABSL_GUARDED_BY(mutex_);
  OverloadPeriod overload_ ABSL_GUARDED_BY(mutex_);
  bool timer_is_set_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace expertd
