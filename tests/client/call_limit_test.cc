// Real CallLimits before a simulated link that serves calls in order, even those past their
// deadline.
#include "client/overload/call_limit.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <map>
#include <random>
#include <vector>

#include "client/overload/jitter.h"

namespace expertd {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

constexpr microseconds kTimePerCall(500);
constexpr milliseconds kTimeout(50);

class SimulatedClients {
 public:
  explicit SimulatedClients(int clients) : limits_(clients) { JitterSource().seed(1); }

  // Poisson arrivals, shed if they find no room. Gives the part of the capacity that was answered.
  double Offer(double load, Clock::duration time) {
    std::exponential_distribution gap(load / Seconds(kTimePerCall));
    answered_ = 0;
    for (const Clock::time_point end = now_ + time; now_ < end;) {
      now_ = After(now_, std::chrono::duration<double>(gap(random_)));
      while (!endings_.empty() && endings_.begin()->first <= now_) {
        endings_.extract(endings_.begin()).mapped()();
      }
      CallLimit& limit = limits_[random_() % limits_.size()];
      if (limit.HasRoom(now_)) Send(limit);
    }
    return answered_ * Seconds(kTimePerCall) / Seconds(time);
  }

 private:
  void Send(CallLimit& limit) {
    const CallLimit::Flight flight = limit.Start(now_, now_ + kTimeout);
    link_free_ = std::max(link_free_, now_) + kTimePerCall;
    const Clock::time_point end = std::min(link_free_, flight.deadline);
    endings_.emplace(end, [this, &limit, flight, end] {
      const bool in_time = end < flight.deadline;
      if (in_time) ++answered_;
      limit.Finish(flight, in_time ? CallLimit::End::kAnswered : CallLimit::End::kExpired, end);
    });
  }

  std::vector<CallLimit> limits_;
  std::mt19937 random_{1};
  Clock::time_point now_;
  Clock::time_point link_free_;
  std::multimap<Clock::time_point, std::function<void()>> endings_;
  int answered_ = 0;
};

TEST(CallLimit, KeepsALinkBusyWithCallsThatAreInTime) {
  for (const int clients : {1, 16, 64}) {
    for (const double load : {1.3, 2.0, 4.0}) {
      SimulatedClients simulated(clients);
      EXPECT_GT(simulated.Offer(load, std::chrono::seconds(5)), 0.85) << clients << " at " << load;
      simulated.Offer(0.5, std::chrono::seconds(1));
      EXPECT_GT(simulated.Offer(0.5, std::chrono::seconds(2)), 0.45) << clients << " at " << load;
    }
  }
}

// One call from each would take twice the timeout, so only pauses can help.
TEST(CallLimit, VeryManyClientsTakeTurns) {
  EXPECT_GT(SimulatedClients(200).Offer(4, std::chrono::seconds(5)), 0.7);
}

TEST(CallLimit, DoesNotLimitCallsThatAreSlowButInTime) {
  CallLimit limit;
  const Clock::time_point start;
  const Clock::time_point answer = start + kTimeout * 9 / 10;
  limit.Finish(limit.Start(start, start + kTimeout), CallLimit::End::kAnswered, answer);
  for (int i = 0; i < 1000; ++i) limit.Start(answer, answer + kTimeout);
  EXPECT_TRUE(limit.HasRoom(answer));
}

TEST(CallLimit, BurstsOfSlowCallsRecoverFromAStall) {
  constexpr int kBurst = 16;
  CallLimit limit;
  Clock::time_point now;
  const auto send_burst = [&](Clock::duration time, CallLimit::End end) {
    std::vector<CallLimit::Flight> flights;
    while (flights.size() < kBurst && limit.HasRoom(now)) {
      flights.push_back(limit.Start(now, now + kTimeout));
    }
    now += time;
    for (const CallLimit::Flight& flight : flights) limit.Finish(flight, end, now);
    return flights.size();
  };
  EXPECT_EQ(send_burst(kTimeout, CallLimit::End::kExpired), kBurst);
  EXPECT_EQ(send_burst(kTimeout * 8 / 10, CallLimit::End::kAnswered), kBurst / 4);
  for (int i = 0; i < 6; ++i) send_burst(kTimeout * 8 / 10, CallLimit::End::kAnswered);
  EXPECT_EQ(send_burst(kTimeout * 8 / 10, CallLimit::End::kAnswered), kBurst);
}

TEST(CallLimit, OneCallThatExpiresDoesNotDelayTheNext) {
  CallLimit limit;
  const Clock::time_point start;
  limit.Finish(limit.Start(start, start + kTimeout), CallLimit::End::kExpired, start + kTimeout);
  EXPECT_TRUE(limit.HasRoom(start + kTimeout));
}

}  // namespace
}  // namespace expertd
