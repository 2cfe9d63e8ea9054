// The server's policy against oldest-first. Each scenario prints one line of a table.
#include "tests/server/simulation.h"

#include <gtest/gtest.h>

#include <cstdio>
#include <string>

#include "absl/strings/str_cat.h"

namespace expertd::simulation {
namespace {

using absl::StrCat;
using enum Habit;

struct Comparison {
  Result convoy;
  Result oldest;
};

class SimulationTest : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    std::printf("| Scenario | tokens/s | oldest-first | p99, us | oldest-first |\n");
  }

  static void Print(const std::string& name, const Figures& ours, const Figures& oldest) {
    std::printf("| %-46s | %7.0f | %7.0f | %6.0f | %6.0f |\n", name.c_str(), ours.tokens_per_second,
                oldest.tokens_per_second, ours.p99_us, oldest.p99_us);
  }

  static Comparison Compare(const std::string& name, const Scenario& scenario) {
    Comparison both = {Simulate(scenario, Policy::kConvoy),
                       Simulate(scenario, Policy::kOldestFirst)};
    Print(name, both.convoy.all, both.oldest.all);
    return both;
  }

  // For every group of callers, so that a busy group cannot hide a starved one.
  static Comparison ExpectNeverMuchWorse(const std::string& name, const Scenario& scenario) {
    Comparison both = Compare(name, scenario);
    for (std::size_t group = 0; group < scenario.groups.size(); ++group) {
      SCOPED_TRACE(StrCat(name, ", group ", group));
      const Figures& convoy = both.convoy.groups[group];
      const Figures& oldest = both.oldest.groups[group];
      EXPECT_GT(oldest.tokens_per_second, 0);
      EXPECT_GE(convoy.tokens_per_second, 0.9 * oldest.tokens_per_second);
      EXPECT_LE(convoy.p99_us, 1.5 * oldest.p99_us);
      EXPECT_LE(convoy.walk_p99_us, 1.5 * oldest.walk_p99_us);
    }
    return both;
  }
};

TEST_F(SimulationTest, ThirtyTwoWalkersShareTheirPasses) {
  for (const std::uint32_t seed : {1, 2, 3}) {
    const auto [convoy, oldest] = ExpectNeverMuchWorse(StrCat("32 walkers, 200 us, seed ", seed),
                                                       {.groups = {{.count = 32}}, .seed = seed});
    EXPECT_GE(convoy.all.tokens_per_second, 200'000);
    EXPECT_GE(convoy.all.tokens_per_second, 3 * oldest.all.tokens_per_second);
    EXPECT_LT(convoy.all.p99_us, oldest.all.p99_us);
  }
}

TEST_F(SimulationTest, OtherWalkers) {
  for (const double pause_us : {500, 2000}) {
    ExpectNeverMuchWorse(StrCat("32 walkers, ", pause_us, " us"),
                         {.groups = {{.count = 32, .pause_us = pause_us}}});
  }
  for (const int count : {2, 4, 8, 256}) {
    ExpectNeverMuchWorse(StrCat(count, " walkers, 200 us"), {.groups = {{.count = count}}});
  }
  ExpectNeverMuchWorse("32 walkers, 200 us, T=1", {.groups = {{.count = 32, .tokens = 1}}});
}

TEST_F(SimulationTest, MixedSizes) {
  ExpectNeverMuchWorse("32 walkers, T=1 to 16384", {.groups = {{.count = 8, .tokens = 1},
                                                               {.count = 16, .tokens = 8},
                                                               {.count = 4, .tokens = 64},
                                                               {.count = 2, .tokens = 512},
                                                               {.tokens = 4096},
                                                               {.tokens = 16384}}});
}

TEST_F(SimulationTest, ASmallCallWaitsForOneLargeBatch) {
  for (const bool cut : {true, false}) {
    const Callers large = {.tokens = 16384, .pause_us = 0, .cut = cut};
    const auto [convoy, oldest] =
        ExpectNeverMuchWorse(cut ? "T=1 beside T=16384 in pieces" : "T=1 beside T=16384 whole",
                             {.groups = {{.tokens = 1}, large}});
    Print("  the T=1 caller", convoy.groups[0], oldest.groups[0]);
    EXPECT_LE(convoy.groups[0].max_us, BatchMicros(4096) + BatchMicros(1) + 100);
    EXPECT_GE(convoy.groups[1].tokens_per_second,
              0.8 * Simulate({.groups = {large}}, Policy::kConvoy).all.tokens_per_second);
  }
}

TEST_F(SimulationTest, OpenLoops) {
  for (const int percent : {50, 70, 90, 110}) {
    const double load = percent / 100.0;
    ExpectNeverMuchWorse(StrCat("Poisson ", percent, "%, calls at random layers"),
                         {.groups = {{.habit = kRandomCalls, .load = load}}});
    ExpectNeverMuchWorse(StrCat("Poisson ", percent, "%, whole walks"),
                         {.groups = {{.habit = kWholeWalks, .load = load}}, .seconds = 6});
    for (const int count : {4, 32}) {
      ExpectNeverMuchWorse(StrCat("Poisson ", percent, "%, ", count, " callers that do not wait"),
                           {.groups = {{.habit = kStep, .count = count, .load = load}}});
    }
  }
}

TEST_F(SimulationTest, CallersThatStayOnALayer) {
  ExpectNeverMuchWorse("8 callers stay on 2 adjacent layers",
                       {.groups = {{.habit = kStay, .count = 8, .layers = {3, 4}}}});
  ExpectNeverMuchWorse("6 callers stay on 6 adjacent layers",
                       {.groups = {{.habit = kStay, .count = 6, .layers = {0, 1, 2, 3, 4, 5}}}});
  ExpectNeverMuchWorse("32 callers stay on 5 scattered layers",
                       {.groups = {{.habit = kStay, .count = 32, .layers = {0, 7, 9, 20, 33}}}});
}

TEST_F(SimulationTest, AFloodedLayerStarvesNoOther) {
  const auto [convoy, oldest] = ExpectNeverMuchWorse(
      "one layer flooded, beside 8 walkers",
      {.groups = {{.habit = kOneLayer, .load = 20}, {.count = 8}}, .seconds = 1});
  Print("  the walkers", convoy.groups[1], oldest.groups[1]);
}

// Where most callers walk, the few that do not pay for the convoy, up to the cap.
TEST_F(SimulationTest, CallsBesideAConvoyWaitNoLongerThanTheCap) {
  const auto [convoy, oldest] =
      Compare("32 walkers, and Poisson 20% at random layers",
              {.groups = {{.count = 32}, {.habit = kRandomCalls, .load = 0.2}}});
  Print("  the random calls", convoy.groups[1], oldest.groups[1]);
  EXPECT_GE(convoy.all.tokens_per_second, 3 * oldest.all.tokens_per_second);
  EXPECT_GE(convoy.groups[1].tokens_per_second, 0.9 * oldest.groups[1].tokens_per_second);
  EXPECT_LE(convoy.groups[1].max_us, 1.5 * kLayers * BatchMicros(32 * 8));
}

// Servers that hold some layers use oldest-first, so the comparison here is the other way round.
TEST_F(SimulationTest, TenDevicesLoseLittleWithoutConvoys) {
  for (const int count : {32, 256}) {
    const auto [convoy, oldest] =
        Compare(StrCat("10 GPUs, ", count, " walkers, if convoys were on"),
                {.groups = {{.count = count}}, .devices = 10, .seconds = 0.5});
    EXPECT_GE(oldest.all.tokens_per_second, 0.75 * convoy.all.tokens_per_second);
    EXPECT_LE(oldest.all.p99_us, 1.5 * convoy.all.p99_us);
  }
}

}  // namespace
}  // namespace expertd::simulation
