// The real LoadShedder and Batcher, before a simulated device and callers that never back off.
#include "server/engine/load_shedder.h"

#include <algorithm>
#include <map>
#include <random>
#include <vector>

#include "base/pushback.h"
#include "tests/support/matchers.h"

namespace expertd {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

constexpr int kPieceTokens = 256;
constexpr microseconds kTimePerBatch(500);
constexpr microseconds kTimePerToken(5);
constexpr milliseconds kTimeout(50);

class SimulatedServer {
 public:
  explicit SimulatedServer(std::vector<int> layers = {0})
      : batcher_({.budget = {.tokens = 4096, .slots = 4096}, .layers = std::move(layers)}) {}

  // Sends a call in pieces, and gives each one's verdict.
  std::vector<absl::Status> Call(int tokens, Clock::duration timeout, int layer = 0) {
    std::vector<absl::Status> verdicts;
    const std::uint64_t id = ++calls_;
    for (int first = 0; first < tokens; first += kPieceTokens) {
      Job job = {.request = {.kind = {.layer = layer, .top_k = 1},
                             .whole = {.tokens = std::min(kPieceTokens, tokens - first)},
                             .deadline = now_ + timeout,
                             .call_tokens = tokens,
                             .call_id = id}};
      verdicts.push_back(shedder_.Admit(job, batcher_, now_));
      if (verdicts.back().ok()) batcher_.Add(std::move(job), now_);
    }
    Pass({});
    return verdicts;
  }

  void Pass(Clock::duration time) {
    const Clock::time_point end = now_ + time;
    while (true) {
      if (work_.jobs.empty()) StartBatch();
      if (work_.jobs.empty() || batch_end_ > end) break;
      now_ = batch_end_;
      batcher_.Complete(std::exchange(work_, {}), now_, ended_);
      CountEnded();
    }
    now_ = end;
  }

  // The tokens of the calls that were answered whole and in time, by their size.
  std::map<int, double> goodput;

 private:
  void StartBatch() {
    work_ = batcher_.Take(now_, ended_);
    shedder_.Observe(ended_, now_);
    CountEnded();
    const double noise = std::uniform_real_distribution(0.9, 1.1)(random_);
    batch_end_ = After(now_, noise * (kTimePerBatch + work_.batch.tokens() * kTimePerToken));
  }

  void CountEnded() {
    for (const Job& job : std::exchange(ended_, {})) {
      const Request& request = job.request;
      if (!job.outcome.status.ok() || now_ > request.deadline) continue;
      const int answered = tokens_answered_[request.call_id] += request.whole.tokens;
      if (answered == request.call_tokens) goodput[answered] += answered;
    }
  }

  Batcher batcher_;
  LoadShedder shedder_;
  std::mt19937 random_{1};
  Clock::time_point now_;
  Work work_;
  Clock::time_point batch_end_;
  std::vector<Job> ended_;
  std::uint64_t calls_ = 0;
  std::map<std::uint64_t, int> tokens_answered_;
};

// Of full batches.
constexpr double kTokensPerSecond =
    4096 / std::chrono::duration<double>(kTimePerBatch + 4096 * kTimePerToken).count();

// Poisson arrivals, in which each size has an equal part of the tokens. Gives the calls refused.
int Offer(SimulatedServer& server, const std::vector<int>& sizes, double load, double seconds,
          int layers = 1) {
  std::vector<double> rates;
  rates.reserve(sizes.size());
  for (const int size : sizes) {
    rates.push_back(load * kTokensPerSecond / size / static_cast<double>(sizes.size()));
  }
  std::mt19937 random(2);
  std::exponential_distribution gap(std::ranges::fold_left(rates, 0.0, std::plus()));
  std::discrete_distribution which(rates.begin(), rates.end());
  int refused = 0;
  while (seconds > 0) {
    const std::chrono::duration<double> time(gap(random));
    seconds -= time.count();
    server.Pass(std::chrono::round<Clock::duration>(time));
    const auto verdicts =
        server.Call(sizes[which(random)], kTimeout, static_cast<int>(random() % layers));
    EXPECT_THAT(verdicts, testing::Each(verdicts.front()));
    if (!verdicts.front().ok()) ++refused;
  }
  return refused;
}

TEST(LoadShedder, GoodputHoldsAndEachSizeHasAShare) {
  constexpr double kSeconds = 3;
  for (const std::vector<int>& sizes : {std::vector{200}, {2000}, {8, 64, 200, 2000}}) {
    for (const double load : {1.3, 2.0, 4.0}) {
      SCOPED_TRACE(absl::StrCat(sizes.size(), " sizes up to ", sizes.back(), " at ", load));
      SimulatedServer server;
      Offer(server, sizes, load, kSeconds);
      double all = 0;
      for (const int size : sizes) {
        const double share = server.goodput[size] / kSeconds / kTokensPerSecond;
        EXPECT_GT(share, 0.5 / static_cast<double>(sizes.size())) << size;
        all += share;
      }
      EXPECT_GT(all, 0.85);
    }
  }
}

TEST(LoadShedder, RefusesNothingBelowCapacityOrSoonAfterAnOverload) {
  SimulatedServer server({0, 1, 2, 3});
  EXPECT_EQ(Offer(server, {8, 200}, 0.6, 2, /*layers=*/4), 0);
  EXPECT_GT(Offer(server, {8, 200}, 4, 1, /*layers=*/4), 0);
  Offer(server, {8, 200}, 0.6, 0.3, /*layers=*/4);
  EXPECT_EQ(Offer(server, {8, 200}, 0.6, 2, /*layers=*/4), 0);
}

TEST(LoadShedder, RefusesOnlyTheCallerInAHurryAndSaysForHowLong) {
  SimulatedServer server;
  for (const int tokens : {4096, 4096}) {
    server.Call(tokens, kTimeout);
    server.Pass(kTimeout);
  }
  server.Call(4096, kTimeout);
  const absl::Status hurried = server.Call(1, milliseconds(5)).front();
  EXPECT_THAT(hurried, FailsWith(absl::StatusCode::kDeadlineExceeded, "overloaded"));
  EXPECT_NEAR(Seconds(PushbackOf(hurried).value_or(milliseconds(0))), 0.021, 0.004);
  EXPECT_THAT(server.Call(1, std::chrono::seconds(1)).front(), IsOk());
}

TEST(LoadShedder, APatientNeighbourDoesNotMakeAnAdmittedCallLate) {
  SimulatedServer server;
  for (const int tokens : {300, 3000}) {
    server.Call(tokens, kTimeout);
    server.Pass(kTimeout);
  }
  server.Call(1000, kTimeout);
  EXPECT_THAT(server.Call(400, milliseconds(12)).front(), IsOk());
  server.Call(3500, std::chrono::seconds(1));
  server.Pass(kTimeout);
  EXPECT_EQ(server.goodput[400], 400);
  EXPECT_EQ(server.goodput[3500], 3500);
}

TEST(BatchTimes, InterpolatesAndGetsOverAPause) {
  BatchTimes times;
  Clock::time_point now;
  EXPECT_EQ(times.Predict(100), Clock::duration::zero());
  times.Record(100, milliseconds(20), now);
  times.Record(300, milliseconds(40), now);
  EXPECT_EQ(times.Predict(200), milliseconds(30));
  EXPECT_EQ(times.Predict(400), milliseconds(50));
  EXPECT_EQ(times.Predict(1'000'000), milliseconds(70));

  times.Record(300, std::chrono::seconds(5), now);
  EXPECT_EQ(times.Predict(300), milliseconds(50));
  times.Record(4000, std::chrono::seconds(5), now);
  times.Record(300, milliseconds(40), now + std::chrono::seconds(11));
  EXPECT_EQ(times.Predict(4000), milliseconds(80));
}

}  // namespace
}  // namespace expertd
