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

// In parts of a call's time. Quicker answers double the limit in each flight time, once it has not
// shrunk for a few timeouts. Slower answers leave it as it is.
constexpr double kQuickAnswer = 0.25;
constexpr double kSlowAnswer = 0.6;
constexpr int kCalmTimeouts = 4;
constexpr Clock::duration kLongestCalm = std::chrono::seconds(1);
// In between, each flight time adds half a call, with these bounds on what one answer adds.
constexpr double kLeastGrowth = 0.05;
constexpr double kMostGrowth = 0.25;
// Factors. Even slow answers must end the pauses in time, since calls may be slow by nature.
constexpr double kGrowthBelowOne = 1.1;
constexpr double kSlowGrowthBelowOne = 1.01;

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
    limit_ = std::max(1.0, std::min<double>(limit_, flight.calls) - kCostOfRefusal);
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
  const double part_used = Seconds(now - flight.start) / Seconds(timeout);
  const bool calm = now - kCalmTimeouts * std::min(timeout, kLongestCalm / kCalmTimeouts) >
                    std::max(last_shrunk_, last_refused_);
  if (part_used < kQuickAnswer && calm) {
    limit_ += std::min(limit_, 1.0);
  } else if (limit_ < 1) {
    limit_ *= part_used < kSlowAnswer ? kGrowthBelowOne : kSlowGrowthBelowOne;
  } else if (part_used < kSlowAnswer) {
    limit_ += std::clamp(0.5 / limit_, kLeastGrowth, kMostGrowth);
  }
}

void CallLimit::Shrink(const Flight& flight, double factor, Clock::time_point now) {
  if (flight.start <= last_shrunk_) return;  // It tells of a limit that has been lowered since.
  last_shrunk_ = now;
  limit_ = limit_ > 1 ? std::max(1.0, factor * std::min<double>(limit_, flight.calls))
                      : std::max(kLowestLimit, factor * limit_);
}

}  // namespace expertd
