#include "server/engine/batcher.h"

#include <array>
#include <deque>
#include <random>

#include "tests/support/matchers.h"

namespace expertd {
namespace {

using std::chrono::milliseconds;
using testing::ElementsAre;
using testing::IsEmpty;

class BatcherTest : public testing::Test {
 protected:
  Request RequestFor(int tokens, BatchKind kind = {.top_k = 2}) {
    return {.kind = kind,
            .whole = {.tokens = tokens,
                      .input = {bytes_.data(), DType::kBF16, 3},
                      .output = {bytes_.data(), DType::kF32, 3},
                      .ids = {bytes_.data(), DType::kI32, kind.top_k}}};
  }

  Request PieceOfLargeCall(int tokens, int layer) {
    Request request = RequestFor(tokens, {.layer = layer, .top_k = 2});
    request.call_tokens = Batcher::kMaxSmallTokens + 1;
    return request;
  }

  void Add(const Request& request) { batcher_.Add({.request = request}, now_ += milliseconds(1)); }

  // Runs the next batch for 10 ms, and gives its segments' sizes.
  std::vector<int> RunNext() {
    Work work = batcher_.Take(now_, ended_);
    last_ = work.batch;
    std::vector<int> sizes;
    sizes.reserve(last_.segments.size());
    for (const Segment& segment : last_.segments) sizes.push_back(segment.tokens);
    batcher_.Complete(std::move(work), now_ += milliseconds(10), ended_);
    return sizes;
  }

  std::array<std::byte, 1024> bytes_ = {};
  Batcher batcher_{{.budget = {.tokens = 10, .slots = 20}, .layers = {0, 1, 5}}};
  Clock::time_point now_;
  Batch last_;
  std::vector<Job> ended_;
};

TEST_F(BatcherTest, MergesWhatFitsAndKeepsTheRestInOrder) {
  for (const int tokens : {4, 7, 8, 5, 1, 2}) Add(RequestFor(tokens));
  EXPECT_THAT(RunNext(), ElementsAre(4, 5, 1));
  EXPECT_THAT(RunNext(), ElementsAre(7, 2));
  EXPECT_THAT(RunNext(), ElementsAre(8));
  EXPECT_TRUE(batcher_.empty());
  ASSERT_EQ(ended_.size(), 6);
  EXPECT_EQ(ended_[3].outcome.batch_tokens, 9);
  EXPECT_EQ(ended_[3].outcome.queue_time, milliseconds(14));
  EXPECT_EQ(ended_[3].outcome.compute_time, milliseconds(10));
}

TEST_F(BatcherTest, OnlyAPieceAtAnIdleDeviceWaitsAndOnlyForItsOwnCall) {
  Request piece = RequestFor(3);
  piece.call_tokens = 9;
  Add(piece);
  EXPECT_LE(batcher_.ready_at(), now_);  // No batch has been timed yet.
  RunNext();

  Add(piece);
  const Clock::time_point limit = now_ + milliseconds(5);
  EXPECT_EQ(batcher_.ready_at(), limit);
  Add(piece);
  EXPECT_EQ(batcher_.ready_at(), limit);
  Add(piece);
  EXPECT_LE(batcher_.ready_at(), now_);
  EXPECT_THAT(RunNext(), ElementsAre(3, 3, 3));

  Add(piece);
  Add(RequestFor(1, {.layer = 1, .top_k = 2}));
  EXPECT_LE(batcher_.ready_at(), now_);
}

TEST_F(BatcherTest, KeepsKindsApartAndServesTheOldestFirst) {
  Add(RequestFor(1, {.layer = 5, .top_k = 2}));
  Add(RequestFor(2, {.layer = 0, .top_k = 2}));
  Add(RequestFor(3, {.layer = 5, .given = Given::kIdsAndWeights, .top_k = 2}));
  Add(RequestFor(4, {.layer = 5, .given = Given::kIdsAndWeights, .top_k = 1}));
  Add(RequestFor(5, {.layer = 5, .top_k = 2}));
  EXPECT_THAT(RunNext(), ElementsAre(1, 5));
  EXPECT_THAT(RunNext(), ElementsAre(2));
  EXPECT_THAT(RunNext(), ElementsAre(3));
  EXPECT_THAT(RunNext(), ElementsAre(4));
}

TEST_F(BatcherTest, SplitsALargeRequestAndLetsOthersInBetween) {
  Add(RequestFor(23));
  Add(RequestFor(1, {.layer = 1, .top_k = 2}));
  now_ += milliseconds(1);
  EXPECT_THAT(RunNext(), ElementsAre(10));
  EXPECT_THAT(ended_, IsEmpty());
  EXPECT_THAT(RunNext(), ElementsAre(1));
  EXPECT_THAT(RunNext(), ElementsAre(10));
  EXPECT_THAT(RunNext(), ElementsAre(3));
  EXPECT_EQ(last_.segments[0].input.data, &bytes_[120]);
  EXPECT_EQ(last_.segments[0].output.data, &bytes_[240]);
  EXPECT_EQ(last_.segments[0].ids.data, &bytes_[160]);
  EXPECT_FALSE(last_.segments[0].logits);
  ASSERT_EQ(ended_.size(), 2);
  EXPECT_EQ(ended_[1].outcome.compute_time, milliseconds(30));
}

TEST_F(BatcherTest, ACallersLargerKLeavesRoomForFewerTokens) {
  Add(RequestFor(5, {.given = Given::kIdsAndWeights, .top_k = 6}));
  EXPECT_THAT(RunNext(), ElementsAre(3));
  EXPECT_THAT(RunNext(), ElementsAre(2));
}

TEST_F(BatcherTest, ExpiredAndCancelledWorkNeverRuns) {
  const std::atomic<bool> yes = true;
  Request expired = RequestFor(1, {.layer = 1, .top_k = 2});
  expired.deadline = now_ + milliseconds(2);
  Request cancelled = RequestFor(2);
  cancelled.cancelled = &yes;
  for (const Request& request : {expired, cancelled, RequestFor(3)}) Add(request);
  EXPECT_THAT(RunNext(), ElementsAre(3));
  ASSERT_EQ(ended_.size(), 3);
  EXPECT_TRUE(absl::IsDeadlineExceeded(ended_[0].outcome.status));
  EXPECT_TRUE(absl::IsCancelled(ended_[1].outcome.status));
  EXPECT_THAT(ended_[2].outcome.status, IsOk());
}

TEST_F(BatcherTest, SmallGoBeforeLargeWhosePiecesMerge) {
  for (const int tokens : {3, 3, 4}) Add(PieceOfLargeCall(tokens, 0));
  Add(RequestFor(1));
  EXPECT_EQ(batcher_.waiting(), 4);
  EXPECT_THAT(RunNext(), ElementsAre(1));
  EXPECT_THAT(RunNext(), ElementsAre(3, 3, 4));
}

TEST_F(BatcherTest, LargeKeepAShareOfTheDevice) {
  for (int i = 0; i < 100; ++i) Add(RequestFor(10));
  for (int i = 0; i < 100; ++i) Add(PieceOfLargeCall(10, 1));
  int large_batches = 0;
  for (int i = 0; i < 60; ++i) {
    RunNext();
    if (last_.kind.layer == 1) ++large_batches;
  }
  EXPECT_GE(large_batches, 20);
  EXPECT_LE(large_batches, 30);
}

TEST_F(BatcherTest, SmallJoinALargeBatchThatTheyWouldWaitFor) {
  Add(PieceOfLargeCall(6, 0));
  Add(RequestFor(1, {.layer = 1, .top_k = 2}));
  Add(RequestFor(2));
  Add(RequestFor(1, {.given = Given::kLogits, .top_k = 2}));
  EXPECT_THAT(RunNext(), ElementsAre(1));
  EXPECT_THAT(RunNext(), ElementsAre(6, 2));
  EXPECT_EQ(batcher_.waiting(), 1);
}

TEST_F(BatcherTest, HasAFullBatchWhenOneLayerFillsTheTokensOrTheSlots) {
  Add(RequestFor(9));
  Add(RequestFor(2, {.layer = 1, .given = Given::kIdsAndWeights, .top_k = 5}));
  EXPECT_FALSE(batcher_.HasFullBatch());
  Add(RequestFor(1));
  EXPECT_TRUE(batcher_.HasFullBatch());
  RunNext();
  EXPECT_FALSE(batcher_.HasFullBatch());
  Add(RequestFor(2, {.layer = 1, .given = Given::kIdsAndWeights, .top_k = 5}));
  EXPECT_TRUE(batcher_.HasFullBatch());
}

TEST_F(BatcherTest, LargeDoNotStartEarlyWhileSmallCallersAreAbout) {
  for (int i = 0; i < 20; ++i) Add(PieceOfLargeCall(10, 1));
  EXPECT_TRUE(batcher_.HasFullBatch());
  Add(RequestFor(1));
  RunNext();
  EXPECT_FALSE(batcher_.HasFullBatch());
  for (int i = 0; i < 10; ++i) RunNext();
  EXPECT_TRUE(batcher_.HasFullBatch());
}

TEST_F(BatcherTest, TakesAPieceWhileTheOneBeforeRunsAndCountsTheTimeOnce) {
  Add(RequestFor(15));
  Work first = batcher_.Take(now_ + milliseconds(1), ended_);
  EXPECT_EQ(batcher_.waiting(), 1);
  Work second = batcher_.Take(now_ + milliseconds(2), ended_);
  EXPECT_EQ(second.batch.tokens(), 5);
  EXPECT_TRUE(batcher_.empty());
  batcher_.Complete(std::move(first), now_ + milliseconds(10), ended_);
  EXPECT_THAT(ended_, IsEmpty());
  batcher_.Complete(std::move(second), now_ + milliseconds(20), ended_);
  ASSERT_EQ(ended_.size(), 1);
  EXPECT_EQ(ended_[0].outcome.queue_time, milliseconds(1));
  EXPECT_EQ(ended_[0].outcome.compute_time, milliseconds(19));
}

TEST_F(BatcherTest, ACancelledJobEndsOnlyOnceItsRunningPieceCompletes) {
  std::atomic<bool> cancelled = false;
  Request request = RequestFor(25);
  request.cancelled = &cancelled;
  Add(request);
  Work running = batcher_.Take(now_, ended_);
  cancelled = true;
  EXPECT_THAT(batcher_.Take(now_, ended_).batch.segments, IsEmpty());
  EXPECT_TRUE(batcher_.empty());
  EXPECT_THAT(ended_, IsEmpty());
  batcher_.Complete(std::move(running), now_, ended_);
  ASSERT_EQ(ended_.size(), 1);
  EXPECT_TRUE(absl::IsCancelled(ended_[0].outcome.status));
}

TEST_F(BatcherTest, ClearEndsWhatWaits) {
  Add(RequestFor(25));
  Add(PieceOfLargeCall(10, 5));
  RunNext();
  batcher_.Clear(ended_);
  EXPECT_EQ(ended_.size(), 2);
  EXPECT_TRUE(batcher_.empty());
  EXPECT_FALSE(batcher_.HasFullBatch());
}

TEST_F(BatcherTest, UnderRandomUseEachJobEndsOnceAndNeverWhileItRuns) {
  struct Record {
    Clock::time_point added;
    int tokens_taken = 0;
    int segments_running = 0;
    int ends = 0;
  };
  std::vector<Record> records(3000);
  // An absent matrix's width is free to carry the job's number through the batcher.
  const auto record_of = [&](const Segment& segment) -> Record& {
    return records[segment.logits.width];
  };
  std::mt19937 random(1);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  std::deque<Work> running;
  for (int added = 0; added < std::ssize(records) || !batcher_.empty() || !running.empty();) {
    now_ += milliseconds(1);
    const int action = below(7);
    if (action == 0 && added < std::ssize(records)) {
      Request request = RequestFor(1 + below(25), {.layer = below(2), .top_k = 1 + below(3)});
      request.whole.logits.width = added;
      request.call_tokens = below(2 * Batcher::kMaxSmallTokens);
      request.deadline = now_ + milliseconds(below(100));
      records[added++].added = now_;
      batcher_.Add({.request = request}, now_);
    } else if (action <= 3 && running.size() < 2) {
      const Batch& batch = running.emplace_back(batcher_.Take(now_, ended_)).batch;
      ASSERT_TRUE(!batch.segments.empty() || batcher_.empty());
      ASSERT_LE(batch.tokens(), 10);
      ASSERT_LE(batch.tokens() * batch.kind.top_k, 20);
      for (const Segment& segment : batch.segments) {
        Record& record = record_of(segment);
        ASSERT_EQ(record.ends, 0);
        ASSERT_EQ(segment.input.data, bytes_.data() + segment.input.BytesOf(record.tokens_taken));
        record.tokens_taken += segment.tokens;
        ++record.segments_running;
      }
    } else if (!running.empty()) {
      for (const Segment& segment : running.front().batch.segments) {
        --record_of(segment).segments_running;
      }
      batcher_.Complete(std::move(running.front()), now_, ended_);
      running.pop_front();
    }
    for (const Job& job : ended_) {
      Record& record = record_of(job.request.whole);
      ++record.ends;
      ASSERT_EQ(record.segments_running, 0);
      ASSERT_EQ(job.outcome.status.ok(), record.tokens_taken == job.request.whole.tokens);
      ASSERT_EQ(job.outcome.queue_time + job.outcome.compute_time, now_ - record.added);
    }
    ended_.clear();
  }
  for (const Record& record : records) ASSERT_EQ(record.ends, 1);
}

}  // namespace
}  // namespace expertd
