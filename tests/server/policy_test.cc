#include "server/engine/policy.h"

#include <gtest/gtest.h>

#include <random>

namespace expertd {
namespace {

using std::chrono::milliseconds;

constexpr int kPlaces = 10;
constexpr Traffic kWalkers = {.walking_share = 1, .batch_time = milliseconds(2)};

struct Waiting {
  int place;
  int for_ms;
};

int Choose(const std::vector<Waiting>& queues, const Traffic& traffic = kWalkers,
           Policy policy = Policy::kConvoy) {
  const Clock::time_point now;
  std::vector<Clock::time_point> waiting_since(kPlaces, kNoneWaiting);
  for (const auto& [place, for_ms] : queues) waiting_since[place] = now - milliseconds(for_ms);
  return ChoosePlace(policy, waiting_since, traffic, now);
}

TEST(PolicyTest, AConvoyServesThePlaceAfterTheWidestEmptyStretch) {
  EXPECT_EQ(Choose({{2, 1}, {3, 5}, {5, 9}}), 2);
  EXPECT_EQ(Choose({{0, 9}, {1, 5}, {8, 1}}), 8);
  EXPECT_EQ(Choose({{0, 1}}), 0);
  EXPECT_EQ(Choose({{9, 1}}), 9);
}

TEST(PolicyTest, OfEqualStretchesTheOlderGoesFirst) {
  EXPECT_EQ(Choose({{1, 1}, {6, 2}}), 6);
  EXPECT_EQ(Choose({{1, 2}, {6, 1}}), 1);
}

TEST(PolicyTest, NoRequestIsHeldBackForMoreThanOneAndAHalfPasses) {
  EXPECT_EQ(Choose({{2, 1}, {3, 29}}), 2);
  EXPECT_EQ(Choose({{2, 1}, {3, 31}}), 3);
  EXPECT_EQ(Choose({{2, 1}, {3, 31}}, {.walking_share = 1, .batch_time = milliseconds(4)}), 2);
}

TEST(PolicyTest, TheOldestGoesFirstIfAskedOrIfCallersDoNotWalk) {
  EXPECT_EQ(Choose({{2, 1}, {3, 5}}, kWalkers, Policy::kOldestFirst), 3);
  EXPECT_EQ(Choose({{2, 1}, {3, 5}}, {.walking_share = 0.5, .batch_time = milliseconds(2)}), 3);
}

// Of calls at `place_of(0)`, `place_of(1)` and so on, each of which runs at once for 1 ms.
template <typename PlaceOf>
Traffic Measure(PlaceOf place_of) {
  TrafficMeter meter(kPlaces);
  Clock::time_point now;
  for (int call = 0; call < 2000; ++call) {
    const int place = place_of(call);
    meter.RecordArrival(place);
    meter.RecordBatch(place, milliseconds(1), now += milliseconds(1));
  }
  return meter.traffic();
}

TEST(TrafficMeterTest, TellsWalkersFromOtherCallers) {
  std::mt19937 random(1);
  EXPECT_NEAR(Measure([](int call) { return call % kPlaces; }).walking_share, 1, 0.01);
  EXPECT_NEAR(Measure([&](int) { return static_cast<int>(random() % kPlaces); }).walking_share, 0.5,
              0.1);
  EXPECT_EQ(Measure([](int) { return 3; }).walking_share, 0);
}

TEST(TrafficMeterTest, AveragesTheBatchTime) {
  EXPECT_NEAR(Seconds(Measure([](int) { return 0; }).batch_time), 1e-3, 1e-6);
}

}  // namespace
}  // namespace expertd
