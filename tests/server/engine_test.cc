#include "server/engine/engine.h"

#include <future>

#include "tests/support/fake_backend.h"
#include "tests/support/matchers.h"

namespace expertd {
namespace {

using absl::StatusCode;
using testing::ElementsAre;

class EngineTest : public testing::Test {
 protected:
  // A second answer would throw.
  std::future<absl::Status> Submit(int tokens) {
    const auto promise = std::make_shared<std::promise<absl::Status>>();
    engine_.Submit({.kind = {.top_k = 1}, .whole = {.tokens = tokens}},
                   [promise](const Outcome& outcome) { promise->set_value(outcome.status); });
    return promise->get_future();
  }

  // Opens the engine with a first request stuck on the device.
  std::future<absl::Status> OpenBusy() {
    backend_.Stall();
    engine_.Open();
    auto first = Submit(1);
    backend_.AwaitBatches(1);
    return first;
  }

  FakeBackend backend_;
  std::atomic<int> losses_ = 0;
  Engine engine_{
      backend_, {.budget = {.tokens = 100, .slots = 100}, .on_device_lost = [this] { ++losses_; }}};
};

TEST_F(EngineTest, RefusesWhileLoading) {
  EXPECT_THAT(Submit(1).get(), FailsWith(StatusCode::kUnavailable, "loading"));
}

TEST_F(EngineTest, BatchesWhatArrivesWhileTheDeviceIsBusy) {
  auto first = OpenBusy();
  auto second = Submit(2);
  auto third = Submit(3);
  EXPECT_THAT(Submit(0).get(), IsOk());
  backend_.Resume();
  for (auto* answer : {&first, &second, &third}) EXPECT_THAT(answer->get(), IsOk());
  EXPECT_THAT(backend_.AwaitBatches(2), ElementsAre(1, 5));
}

TEST_F(EngineTest, DrainingFinishesWhatWasAccepted) {
  auto running = OpenBusy();
  auto queued = Submit(250);
  const std::jthread drainer([&] { engine_.Drain(); });
  while (engine_.Availability().ok()) std::this_thread::yield();
  EXPECT_THAT(Submit(1).get(), FailsWith(StatusCode::kUnavailable, "draining"));
  backend_.Resume();
  EXPECT_THAT(running.get(), IsOk());
  EXPECT_THAT(queued.get(), IsOk());
}

TEST_F(EngineTest, ALostDeviceFailsEveryCall) {
  auto running = OpenBusy();
  auto queued = Submit(2);
  backend_.Resume(absl::InternalError("it fell off the bus"));
  const auto lost = FailsWith(StatusCode::kInternal, "fell off the bus");
  EXPECT_THAT(running.get(), lost);
  EXPECT_THAT(queued.get(), lost);
  EXPECT_THAT(Submit(1).get(), lost);
  EXPECT_EQ(losses_, 1);
}

}  // namespace
}  // namespace expertd
