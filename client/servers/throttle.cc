#include "client/servers/throttle.h"

#include <utility>

#include "client/servers/loop.h"

namespace expertd {
namespace {

// The time that a call needs, in recent flight times.
constexpr double kTimeNeeded = 1.25;
// Under overload, the part of its time that a call may wait.
constexpr double kMostWait = 0.125;

}  // namespace

std::optional<Throttle::Flight> Throttle::TryStart(Clock::time_point deadline) {
  const MutexLock lock(mutex_);
  const Clock::time_point now = Clock::now();
  if (!waiting_.empty() || !limit_.HasRoom(now)) return std::nullopt;
  return limit_.Start(now, deadline);
}

void Throttle::Enqueue(Clock::time_point deadline, Proceed proceed) {
  const MutexLock lock(mutex_);
  waiting_.push_back({.since = Clock::now(), .deadline = deadline, .proceed = std::move(proceed)});
  Advance();
}

void Throttle::Finish(const Flight& flight, CallLimit::End end) {
  const MutexLock lock(mutex_);
  limit_.Finish(flight, end, Clock::now());
  if (!waiting_.empty()) Advance();
}

bool Throttle::ShouldShed(const Waiting& call, Clock::time_point now) {
  const Clock::duration timeout = call.deadline - call.since;
  if (call.deadline - now < kTimeNeeded * limit_.flight_time()) {
    overload_.Prolong(timeout, now);
    return true;
  }
  return overload_.Includes(now) && now - call.since > kMostWait * timeout;
}

void Throttle::Advance() {
  const Clock::time_point now = Clock::now();
  for (; !waiting_.empty(); waiting_.pop_front()) {
    Waiting& call = waiting_.front();
    std::optional<Flight> flight;
    if (!ShouldShed(call, now)) {
      if (!limit_.HasRoom(now)) break;
      flight = limit_.Start(now, call.deadline);
    }
    ClientLoop().Post([proceed = std::move(call.proceed), flight] { proceed(flight); });
  }
  // Only a pause ends with no call arriving or finishing.
  if (waiting_.empty() || now >= limit_.paused_until() || std::exchange(timer_is_set_, true))
    return;
  ClientLoop().Post(
      [this, self = shared_from_this()] {
        const MutexLock lock(mutex_);
        timer_is_set_ = false;
        Advance();
      },
      limit_.paused_until() - now);
}

}  // namespace expertd
