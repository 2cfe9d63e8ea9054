// Runs requests on one device, from one thread.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "kernels/backend.h"
#include "server/engine/batcher.h"
#include "server/engine/request.h"

namespace expertd {

// An idle device starts a request at once; batches form from what arrives while it is busy. The
// engine itself sets no bound on its queues: requests' buffers come from a BufferPool, which does.
class Engine {
 public:
  struct Options {
    BatchBudget budget;
    // Both are called on the device thread: as each batch starts, and once if the device is lost.
    std::function<void(const Batch&)> on_batch = [](const Batch&) {};
    std::function<void()> on_device_lost = [] {};
  };

  // `backend` must outlive the engine, which leaves it alone until Open.
  Engine(Backend& backend, Options options);
  ~Engine() { Drain(); }
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  // Begins to accept requests. Call it once, when the backend is loaded.
  void Open();

  // Stops accepting requests, and returns when those accepted are done.
  void Drain();

  // OK if requests are accepted; UNAVAILABLE while loading or draining; INTERNAL for a lost device.
  absl::Status Availability() const;

  // Calls `done` exactly once: at once if the request is refused or empty, and otherwise on the
  // device thread, which it should not hold for long. Thread-safe.
  void Submit(const Request& request, Done done);

 private:
  void RunDevice();
  void Fail(const absl::Status& error, std::vector<Job> jobs);

  Backend& backend_;
  const Options options_;
  mutable std::mutex mutex_;
  std::condition_variable wake_;
  absl::Status availability_ = absl::UnavailableError("the server is loading its weights");
  Batcher batcher_;
  std::thread device_thread_;
};

}  // namespace expertd
