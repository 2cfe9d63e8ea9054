// The threads behind a gRPC completion queue, in the server and in the client.
#pragma once

#include <grpcpp/completion_queue.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "base/mutex.h"

namespace expertd {

// In gRPC, a thread that blocks on a completion queue takes over the process's sockets. Every
// message then has to wake that thread, even if another one is polling. So this loop lets only as
// many threads into gRPC as there is demand for, and the rest sleep outside it. With one call at a
// time, that is a single thread. While there is activity, those inside poll.
//
// Thread-safe. Handlers run on any of the threads, or on a guest, and must not block.
class EventLoop {
 public:
  using Handler = std::function<void(bool ok)>;

  enum class Manner : std::uint8_t {
    kPolling,   // Threads poll for a while after activity.
    kBlocking,  // Threads always block.
    kPeriodic,  // For rare events beside another loop: it checks every few ms, and never blocks.
  };

  // `queue` must outlive the loop.
  EventLoop(grpc::CompletionQueue& queue, int threads, Manner manner);
  // Waits for every tag to return, and shuts the queue down.
  ~EventLoop();
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;

  grpc::CompletionQueue* queue() const { return &queue_; }

  // A tag for one operation on the queue. `handler` is called when it ends.
  void* Tag(Handler handler);

  // Frees a tag that gRPC will never return.
  void Forget(void* tag);

  void Post(std::function<void()> task, Clock::duration delay = {});

  // Keeps threads awake for as long as it lives.
  struct Release {
    void operator()(EventLoop* loop) const { loop->ChangeDemand(-threads); }
    int threads;
  };
  using Demand = std::unique_ptr<EventLoop, Release>;
  Demand Need(int threads);

  // An outside thread that stands in for one of the loop's, so that its own reply needs no
  // hand-over. A polling loop admits one at a time; any other guest does nothing.
  class Guest {
   public:
    explicit Guest(EventLoop& loop);
    ~Guest();
    Guest(const Guest&) = delete;
    Guest& operator=(const Guest&) = delete;

    bool admitted() const { return admitted_; }

    // Handles events until `done` is set, the polling time is over, or `deadline`. If what it waits
    // for comes another way, it mostly calls `poll_elsewhere` instead.
    void PollUntil(const std::atomic<bool>& done, Clock::time_point deadline,
                   const std::function<void()>& poll_elsewhere = nullptr);

   private:
    EventLoop& loop_;
    bool admitted_;
  };

 private:
  using NextStatus = grpc::CompletionQueue::NextStatus;

  struct Worker {
    std::atomic<Clock::time_point> wanted_until = {};
    std::atomic<bool> asleep = false;
    std::condition_variable wake;
    std::thread thread;
  };

  void ChangeDemand(int change);
  bool IsWanted(int worker, Clock::time_point now) const;
  void Sleep(int worker);
  void Work(int worker);
  NextStatus Poll();
  NextStatus HandleNext(Clock::duration timeout);

  grpc::CompletionQueue& queue_;
  const Manner manner_;
  std::atomic<int> tags_ = 0;
  std::atomic<int> demand_ = 0;  // In threads, less one for a guest.
  std::atomic<Clock::time_point> last_activity_ = {};
  std::atomic<bool> has_guest_ = false;
  std::atomic<Clock::time_point> last_guest_ = {};
  Clock::time_point guests_next_poll_;  // Of the queue, while they mostly poll elsewhere.
  Mutex sleep_mutex_;                   // It guards no data: it keeps a wake-up from being missed.
  std::vector<Worker> workers_;
};

}  // namespace expertd
