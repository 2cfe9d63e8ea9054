#include "server/engine/engine.h"

#include <future>
#include <memory>
#include <random>

#include "tests/support/fake_backend.h"
#include "tests/support/matchers.h"

namespace expertd {
namespace {

using absl::StatusCode;
using testing::ElementsAre;

// The parameter says whether the device is asynchronous, and the engine polls.
class EngineTest : public testing::TestWithParam<bool> {
 protected:
  Engine::Options Options(Clock::duration batch_timeout = std::chrono::minutes(1)) {
    return {.batching = {.budget = {.tokens = 100, .slots = 100}, .layers = {0, 1, 2}},
            .polls = GetParam(),
            .batch_timeout = batch_timeout,
            .on_device_lost = [this] { ++losses_; }};
  }

  void TearDown() override { backend_.Resume(); }

  // A second answer would throw.
  std::future<absl::Status> Submit(int tokens) {
    const auto promise = std::make_shared<std::promise<absl::Status>>();
    engine_->Submit({.kind = {.top_k = 1}, .whole = {.tokens = tokens}},
                    [promise](const Outcome& outcome) { promise->set_value(outcome.status); });
    return promise->get_future();
  }

  // Opens the engine with a first request stuck on the device.
  std::future<absl::Status> OpenBusy() {
    backend_.Stall();
    engine_->Open();
    auto first = Submit(1);
    backend_.AwaitBatches(1);
    return first;
  }

  FakeBackend backend_{GetParam()};
  std::atomic<int> losses_ = 0;
  std::unique_ptr<Engine> engine_ = std::make_unique<Engine>(backend_, Options());
};

INSTANTIATE_TEST_SUITE_P(Devices, EngineTest, testing::Bool(),
                         [](const auto& mode) { return mode.param ? "asynchronous" : "blocking"; });

TEST_P(EngineTest, RefusesWhileLoading) {
  EXPECT_THAT(Submit(1).get(), FailsWith(StatusCode::kUnavailable, "loading"));
}

TEST_P(EngineTest, BatchesWhatArrivesWhileTheDeviceIsBusy) {
  auto first = OpenBusy();
  auto second = Submit(2);
  auto third = Submit(3);
  EXPECT_THAT(Submit(0).get(), IsOk());
  backend_.Resume();
  for (auto* answer : {&first, &second, &third}) EXPECT_THAT(answer->get(), IsOk());
  EXPECT_THAT(backend_.AwaitBatches(2), ElementsAre(1, 5));
}

TEST_P(EngineTest, DrainingFinishesWhatWasAccepted) {
  auto running = OpenBusy();
  auto queued = Submit(250);
  const std::jthread drainer([&] { engine_->Drain(); });
  while (engine_->Availability().ok()) std::this_thread::yield();
  EXPECT_THAT(Submit(1).get(), FailsWith(StatusCode::kUnavailable, "draining"));
  backend_.Resume();
  EXPECT_THAT(running.get(), IsOk());
  EXPECT_THAT(queued.get(), IsOk());
}

TEST_P(EngineTest, ALostDeviceFailsEveryCall) {
  auto running = OpenBusy();
  auto queued = Submit(2);
  backend_.Resume(absl::InternalError("it fell off the bus"));
  const auto lost = FailsWith(StatusCode::kInternal, "fell off the bus");
  EXPECT_THAT(running.get(), lost);
  EXPECT_THAT(queued.get(), lost);
  EXPECT_THAT(Submit(1).get(), lost);
  EXPECT_EQ(losses_, 1);
}

TEST_P(EngineTest, ABatchThatNeverEndsLosesTheDevice) {
  engine_ = std::make_unique<Engine>(backend_, Options(std::chrono::milliseconds(40)));
  auto running = OpenBusy();
  auto queued = Submit(2);
  const auto lost = FailsWith(StatusCode::kInternal, "did not end within 0.04 s");
  EXPECT_THAT(running.get(), lost);
  EXPECT_THAT(queued.get(), lost);
  engine_->Drain();
  EXPECT_EQ(losses_, 1);
}

TEST_P(EngineTest, AnIdleDeviceIsNotTakenForAHungOne) {
  engine_ = std::make_unique<Engine>(backend_, Options(std::chrono::milliseconds(200)));
  engine_->Open();
  EXPECT_THAT(Submit(1).get(), IsOk());
  std::this_thread::sleep_for(std::chrono::milliseconds(300));
  EXPECT_THAT(Submit(1).get(), IsOk());
}

using OverlapTest = EngineTest;
INSTANTIATE_TEST_SUITE_P(Asynchronous, OverlapTest, testing::Values(true));

TEST_P(OverlapTest, TheNextBatchOverlapsOnlyIfItIsFullOrTheLastIsCopyingOut) {
  auto first = OpenBusy();
  auto second = Submit(2);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  EXPECT_THAT(backend_.AwaitBatches(1), ElementsAre(1));
  backend_.Stall(Progress::kCopyingOut);
  EXPECT_THAT(backend_.AwaitBatches(2), ElementsAre(1, 2));
  backend_.Resume();
  EXPECT_THAT(first.get(), IsOk());
  EXPECT_THAT(second.get(), IsOk());

  backend_.Stall();
  auto large = Submit(250);
  EXPECT_THAT(backend_.AwaitBatches(4), ElementsAre(1, 2, 100, 100));
  backend_.Resume();
  EXPECT_THAT(large.get(), IsOk());
}

TEST_P(EngineTest, EveryRequestOfManyThreadsEndsOnce) {
  constexpr int kThreads = 4;
  constexpr int kEach = 2500;
  std::vector<std::atomic<int>> answers(std::size_t{kThreads} * kEach);
  std::vector<std::atomic<bool>> cancelled(answers.size());
  std::atomic<int> succeeded = 0;
  engine_->Open();
  const auto submit = [&](int thread) {
    std::minstd_rand random(thread + 1);
    for (int i = thread * kEach; i < (thread + 1) * kEach; ++i) {
      Request request = {.kind = {.layer = i % 3, .top_k = 1},
                         .whole = {.tokens = i % 50 == 0 ? 300 : 1 + i % 9},
                         .cancelled = &cancelled[i]};
      if (i % 4 == 1) request.deadline = Clock::now() + std::chrono::microseconds(random() % 100);
      engine_->Submit(request, [&, i](const Outcome& outcome) {
        ++answers[i];
        if (outcome.status.ok()) ++succeeded;
      });
      if (i % 4 == 2) cancelled[i] = true;
    }
  };
  std::vector<std::jthread> threads(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) threads[thread] = std::jthread(submit, thread);
  threads.clear();
  engine_->Drain();
  for (const std::atomic<int>& count : answers) ASSERT_EQ(count, 1);
  EXPECT_GE(succeeded, answers.size() / 2);
  EXPECT_EQ(engine_->waiting(), 0);
}

}  // namespace
}  // namespace expertd
