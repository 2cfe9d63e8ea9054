#include "server/engine/batcher.h"

#include <array>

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
  Batcher batcher_{{.tokens = 10, .slots = 20}};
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

}  // namespace
}  // namespace expertd
