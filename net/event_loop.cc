#include "net/event_loop.h"

#include <grpcpp/alarm.h>

#include <algorithm>
#include <utility>

#include "base/polling.h"

namespace expertd {
namespace {

using std::chrono::milliseconds;

// A thread that was in demand stays this long for the next burst.
constexpr auto kLinger = kPollingTime;
// The first thread stays out of gRPC this long after a guest, who is likely to come back.
constexpr auto kGuestsReturn = milliseconds(100);
// Between two checks of the queue by guests that wait for something else.
constexpr auto kGuestsPeriod = std::chrono::microseconds(200);
// Between two checks of a periodic loop.
constexpr auto kPeriod = milliseconds(10);

gpr_timespec FromNow(Clock::duration time) {
  if (time <= Clock::duration::zero()) return gpr_inf_past(GPR_CLOCK_MONOTONIC);
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_nanos(std::chrono::nanoseconds(time).count(), GPR_TIMESPAN));
}

}  // namespace

EventLoop::EventLoop(grpc::CompletionQueue& queue, int threads, Manner manner)
    : queue_(queue), manner_(manner), workers_(threads) {
  for (int i = 0; i < threads; ++i) workers_[i].thread = std::thread(&EventLoop::Work, this, i);
}

EventLoop::~EventLoop() {
  const Demand all = Need(static_cast<int>(workers_.size()));
  // A handler starts its next operation before its own tag is freed, so none can follow the last.
  while (tags_ > 0) std::this_thread::sleep_for(milliseconds(1));
  queue_.Shutdown();
  for (Worker& worker : workers_) worker.thread.join();
}

void* EventLoop::Tag(Handler handler) {
  ++tags_;
  return new Handler(std::move(handler));
}

void EventLoop::Forget(void* tag) {
  delete static_cast<Handler*>(tag);
  --tags_;
}

void EventLoop::Post(std::function<void()> task, Clock::duration delay) {
  const auto alarm = std::make_shared<grpc::Alarm>();
  alarm->Set(&queue_, FromNow(delay), Tag([alarm, task = std::move(task)](bool) { task(); }));
}

EventLoop::Demand EventLoop::Need(int threads) {
  ChangeDemand(threads);
  return {this, Release{threads}};
}

void EventLoop::ChangeDemand(int change) {
  const int before = demand_.fetch_add(change);
  const Clock::time_point now = Clock::now();
  last_activity_.store(now, std::memory_order_relaxed);
  const int wanted = std::min(std::max(before, before + change), static_cast<int>(workers_.size()));
  for (int i = 0; i < wanted; ++i) {
    Worker& worker = workers_[i];
    worker.wanted_until.store(now + kLinger, std::memory_order_relaxed);
    if (!worker.asleep || !worker.asleep.exchange(false)) continue;
    MutexLock lock(sleep_mutex_);  // Once this is had, the worker is inside its wait.
    lock.Unlock();
    worker.wake.notify_one();
  }
}

bool EventLoop::IsWanted(int worker, Clock::time_point now) const {
  return worker < demand_ || now < workers_[worker].wanted_until.load() ||
         (worker == 0 && now > last_guest_.load() + kGuestsReturn);
}

void EventLoop::Sleep(int worker) {
  Worker& self = workers_[worker];
  MutexLock lock(sleep_mutex_);
  self.asleep = true;
  if (worker < demand_) return;
  lock.WaitUntil(self.wake, Clock::now() + (worker == 0 ? kGuestsReturn : std::chrono::hours(1)));
}

void EventLoop::Work(int worker) {
  while (true) {
    const Clock::time_point now = Clock::now();
    if (!IsWanted(worker, now)) {
      Sleep(worker);
      continue;
    }
    NextStatus status;
    if (manner_ == Manner::kPolling && now < last_activity_.load() + kPollingTime) {
      status = Poll();
    } else if (manner_ == Manner::kPeriodic) {
      status = HandleNext({});
      if (status == NextStatus::TIMEOUT) std::this_thread::sleep_for(kPeriod);
    } else {
      status = HandleNext(worker == 0 ? kGuestsReturn : kLinger);
    }
    if (status == NextStatus::SHUTDOWN) return;
  }
}

EventLoop::NextStatus EventLoop::Poll() {
  const NextStatus status = HandleNext({});
  if (status == NextStatus::TIMEOUT) std::this_thread::yield();
  return status;
}

EventLoop::NextStatus EventLoop::HandleNext(Clock::duration timeout) {
  void* tag = nullptr;
  bool ok = false;
  const auto status = queue_.AsyncNext(&tag, &ok, FromNow(timeout));
  if (status == NextStatus::GOT_EVENT) {
    (*static_cast<Handler*>(tag))(ok);
    Forget(tag);
  }
  return status;
}

EventLoop::Guest::Guest(EventLoop& loop)
    : loop_(loop), admitted_(loop.manner_ == Manner::kPolling && !loop.has_guest_.exchange(true)) {
  if (!admitted_) return;
  loop_.last_guest_ = Clock::now();
  loop_.ChangeDemand(-1);
}

EventLoop::Guest::~Guest() {
  if (!admitted_) return;
  loop_.has_guest_ = false;
  loop_.ChangeDemand(1);
}

void EventLoop::Guest::PollUntil(const std::atomic<bool>& done, Clock::time_point deadline,
                                 const std::function<void()>& poll_elsewhere) {
  Clock::time_point now = Clock::now();
  deadline = std::min(deadline, now + kPollingTime);
  for (; admitted_ && !done && now < deadline; now = Clock::now()) {
    if (poll_elsewhere && now < loop_.guests_next_poll_) {
      poll_elsewhere();
    } else if (loop_.Poll() == NextStatus::TIMEOUT) {
      loop_.guests_next_poll_ = now + kGuestsPeriod;
    }
  }
}

}  // namespace expertd
