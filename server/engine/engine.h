// Runs requests on one device, from one thread.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "base/mutex.h"
#include "kernels/backend.h"
#include "server/engine/batcher.h"
#include "server/engine/load_shedder.h"
#include "server/engine/request.h"

namespace expertd {

struct BatchReport {
  const Batch& batch;
  Clock::duration busy_time;  // Time shared with the batch before counts for that one.
  std::span<const int> rows_of_expert;
};

// An idle device starts a request at once; batches form from what arrives while it is busy. Its
// queues are bounded by the calls' deadlines, and by the BufferPool that their buffers come from.
class Engine {
 public:
  enum class State : std::uint8_t { kLoading, kServing, kDraining, kLost };

  struct Options {
    Batcher::Options batching;
    bool polls = false;  // Whether the device thread polls for a while before it sleeps.
    Clock::duration batch_timeout = std::chrono::minutes(1);  // Then the device counts as lost.
    // Called on the device thread as each batch ends.
    std::function<void(const BatchReport&)> on_batch = [](const BatchReport&) {};
    // Called once, before the pending requests fail.
    std::function<void()> on_device_lost = [] {};
  };

  // `backend` must outlive the engine, which leaves it alone until Open.
  Engine(Backend& backend, Options options);
  // Drains, and waits for the device thread, which a device that hangs may never let go.
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  // Begins to accept requests. Call it once, when the backend is loaded.
  void Open();

  // Stops accepting requests, and returns when those accepted have been answered.
  void Drain();

  State state() const { return state_; }

  // OK if requests are accepted; UNAVAILABLE while loading or draining; INTERNAL for a lost device.
  absl::Status Availability() const;

  // The requests that wait for the device.
  int waiting() const { return waiting_; }

  // Calls `done` exactly once: at once if the request is refused or empty, and otherwise on one of
  // the engine's threads, which it should not hold for long. Thread-safe.
  void Submit(const Request& request, Done done);

 private:
  class DeviceLoop;

  // Copies the batcher's state to the atomics below.
  void Publish() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Watch();
  void Fail(const absl::Status& error);
  void Finish();

  Backend& backend_;
  const Options options_;

  // Written under the mutex. The device thread polls them without it.
  std::atomic<State> state_ = State::kLoading;
  std::atomic<int> waiting_ = 0;
  std::atomic<bool> has_full_batch_ = false;
  std::atomic<Clock::time_point> ready_at_ = {};

  mutable Mutex mutex_;
  std::condition_variable work_came_;
  std::condition_variable finished_changed_;
  absl::Status loss_;  // Set once, before the state says so, and then read without the mutex.
  // Whether every request that will be accepted has been answered.
  bool finished_ ABSL_GUARDED_BY(mutex_) = true;
  Batcher batcher_ ABSL_GUARDED_BY(mutex_);
  LoadShedder shedder_ ABSL_GUARDED_BY(mutex_);
  std::deque<Work> running_ ABSL_GUARDED_BY(mutex_);
  std::int64_t batches_done_ ABSL_GUARDED_BY(mutex_) = 0;
  std::jthread device_thread_;
  std::jthread watchdog_;
};

}  // namespace expertd
