#include "client/overload/call_limit.h"

#include <algorithm>

#include "client/overload/jitter.h"

namespace expertd {
namespace {

// A refusal wastes little, and takes this many calls off the limit. As a factor, it would hurt
// small calls most, since they meet more refusals.
constexpr double kCostOfRefusal = 0.5;
// What is left of the limit after a call has run out of time, or a refusal with a limit below one.
constexpr double kAfterExpiry = 0.5;
constexpr double kAfterRefusal = 0.75;
constexpr double kLowestLimit = 1.0 / 8;
constexpr std::chrono::duration<double> kLongestPause(0.5);

// In parts of the time that a call has beyond the least flight time, which tells nothing of the
// load. Quicker answers double the limit in each flight time, once it has not shrunk for a few
// timeouts. Slower answers leave it as it is.
constexpr double kQuickAnswer = 0.1;
constexpr double kSlowAnswer = 0.45;
constexpr int kCalmTimeouts = 4;
constexpr Clock::duration kLongestCalm = std::chrono::milliseconds(500);
constexpr auto kLeastTimeRemembered = std::chrono::seconds(10);
// In between, each flight time adds half a call, with these bounds on what one answer adds.
constexpr double kLeastGrowth = 0.05;
constexpr double kMostGrowth = 0.25;
// Below one call, each answer multiplies it by this.
constexpr double kGrowthBelowOne = 1.1;

constexpr int kFlightsAveraged = 4;

}  // namespace

CallLimit::Flight CallLimit::Start(Clock::time_point now, Clock::time_point deadline) {
  return {.start = now, .deadline = deadline, .calls = ++calls_};
}

void CallLimit::Finish(const Flight& flight, End end, Clock::time_point now) {
  --calls_;
  if (end == End::kOther) return;
  const Clock::duration time = now - flight.start;
  if (end == End::kAnswered) {
    flight_time_ += (time - flight_time_) / kFlightsAveraged;
    Grow(flight, now);
  } else if (end == End::kRefused && limit_ > 1) {
    limit_ = std::max(1.0, std::min<double>(limit_, calls_ + 1) - kCostOfRefusal);
    last_refused_ = now;
  } else {
    Shrink(flight, end == End::kRefused ? kAfterRefusal : kAfterExpiry, now);
  }
  if (limit_ >= 1) return;
  const auto pause = std::max(time, flight_time_) * (1 / limit_ - 1);
  paused_until_ =
      After(now, Jittered(std::min<std::chrono::duration<double>>(pause, kLongestPause)));
}

void CallLimit::Grow(const Flight& flight, Clock::time_point now) {
  const Clock::duration timeout = flight.deadline - flight.start;
  const Clock::duration time = now - flight.start;
  if (time <= least_time_ || now > least_time_seen_ + kLeastTimeRemembered) {
    least_time_ = time;
    least_time_seen_ = now;
  }
  const double part_used = Seconds(time - least_time_) / Seconds(timeout - least_time_);
  const bool calm = now - kCalmTimeouts * std::min(timeout, kLongestCalm / kCalmTimeouts) >
                    std::max(last_shrunk_, last_refused_);
  if (part_used < kQuickAnswer && calm) {
    limit_ += std::min(limit_, 1.0);
  } else if (part_used < kSlowAnswer) {
    limit_ = limit_ < 1 ? limit_ * kGrowthBelowOne
                        : limit_ + std::clamp(0.5 / limit_, kLeastGrowth, kMostGrowth);
  }
}

void CallLimit::Shrink(const Flight& flight, double factor, Clock::time_point now) {
  if (flight.start <= last_shrunk_) return;  // It tells of a limit that has been lowered since.
  last_shrunk_ = now;
  // The calls ahead of it were too many. But the first of a burst had none ahead.
  const int calls = std::max(flight.calls, (calls_ + 1) / 2);
  limit_ = limit_ > 1 ? std::max(1.0, factor * std::min<double>(limit_, calls))
                      : std::max(kLowestLimit, factor * limit_);
}

}  // namespace expertd
