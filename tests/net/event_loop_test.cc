#include "net/event_loop.h"

#include <gtest/gtest.h>

#include <future>
#include <latch>

namespace expertd {
namespace {

using Manner = EventLoop::Manner;
using std::chrono::milliseconds;

class EventLoopTest : public testing::TestWithParam<Manner> {
 protected:
  grpc::CompletionQueue queue_;
};

INSTANTIATE_TEST_SUITE_P(Manners, EventLoopTest,
                         testing::Values(Manner::kPolling, Manner::kBlocking, Manner::kPeriodic));

TEST_P(EventLoopTest, RunsEveryTaskBeforeItIsDestroyed) {
  std::atomic<int> ran = 0;
  {
    EventLoop loop(queue_, 3, GetParam());
    for (int i = 0; i < 100; ++i) {
      loop.Post([&, i] { loop.Post([&] { ++ran; }, milliseconds(i % 5)); });
    }
  }
  EXPECT_EQ(ran, 100);
}

TEST_P(EventLoopTest, DemandWakesAsManyThreads) {
  std::latch together(3);
  EventLoop loop(queue_, 3, GetParam());
  std::this_thread::sleep_for(milliseconds(10));  // So that the spare threads are asleep.
  const EventLoop::Demand demand = loop.Need(3);
  std::promise<void> met;
  for (int i = 0; i < 3; ++i) {
    loop.Post([&, i] {
      together.arrive_and_wait();
      if (i == 0) met.set_value();
    });
  }
  EXPECT_EQ(met.get_future().wait_for(std::chrono::seconds(30)), std::future_status::ready);
}

TEST(EventLoop, AGuestHandlesItsOwnEventsAndLeavesTheRestToTheLoop) {
  grpc::CompletionQueue queue;
  EventLoop loop(queue, 2, Manner::kPolling);
  int handled_here = 0;
  for (int i = 0; i < 200; ++i) {
    std::atomic<bool> done = false;
    std::promise<std::thread::id> handler;
    EventLoop::Demand demand;
    {
      EventLoop::Guest guest(loop);
      demand = loop.Need(1);
      // The last takes longer than a guest stays.
      loop.Post(
          [&] {
            done = true;
            handler.set_value(std::this_thread::get_id());
          },
          milliseconds(i == 199 ? 20 : 0));
      guest.PollUntil(done, Clock::time_point::max());
    }
    if (handler.get_future().get() == std::this_thread::get_id()) ++handled_here;
  }
  EXPECT_GT(handled_here, 0);
  EXPECT_LT(handled_here, 200);
}

}  // namespace
}  // namespace expertd
