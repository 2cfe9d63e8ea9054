// The whole server: a model on a backend, behind an engine, gRPC and a metrics port.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "expertd/tls_files.h"
#include "kernels/backend.h"
#include "model/checkpoint/checkpoint.h"
#include "net/address.h"
#include "server/call/served_model.h"
#include "server/engine/buffer_pool.h"
#include "server/engine/engine.h"
#include "server/metrics/exposer.h"
#include "server/metrics/metrics.h"

namespace expertd {

class CallerMemory;
class RequestPath;
class Ports;

class Server {
 public:
  struct Options {
    std::vector<int> layers;             // Some of the model's, ascending.
    std::optional<ExpertRange> experts;  // By default, all.
    Address listen;
    std::optional<Address> metrics_listen;
    std::optional<Address> health_listen;  // A plaintext port that serves health alone.
    TlsFiles tls;
    int max_batch_tokens = 0;
    std::int64_t queue_bytes = 0;
    int rpc_threads = 1;
    std::optional<Clock::duration> batch_timeout;  // By default, one that suits the device.
    Metrics::Options metrics;
    // Called once, on one of the engine's threads. By then health says NOT_SERVING.
    std::function<void()> on_device_lost = [] {};
    std::string model_name;
    std::optional<Address> local_listen;  // A Unix socket, with shared memory.
  };

  // Opens the ports. Calls are answered UNAVAILABLE until Load has succeeded.
  static absl::StatusOr<std::unique_ptr<Server>> Listen(Model model,
                                                        std::unique_ptr<Backend> backend,
                                                        Options options);

  ~Server();
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;

  // Loads the weights, runs a first batch, and begins to serve.
  absl::Status Load(const LoadProgress& progress);

  // Turns health to NOT_SERVING and finishes what was accepted. Fails if the device was lost,
  // and then destroying the server waits for a device that may hang.
  absl::Status Drain();

  // After Drain: gives replies a few seconds to leave, and closes the gRPC ports.
  void Close();

  Metrics& metrics() { return metrics_; }

  // With the ports that were bound.
  const Options& options() const { return options_; }

 private:
  Server(Model model, std::unique_ptr<Backend> backend, Options options);

  absl::Status Open();
  void AddGauges();
  absl::Status WarmUp();
  void SetHealth(bool ready);
  Engine::Options EngineOptions();
  bool Polls() const;

  Model model_;
  std::unique_ptr<Backend> backend_;
  Options options_;
  Residency residency_;
  ServedModel served_;
  std::shared_ptr<BufferPool> pool_;
  std::unique_ptr<CallerMemory> caller_memory_;
  Metrics metrics_;
  Engine engine_;
  std::unique_ptr<RequestPath> path_;
  std::atomic<std::int64_t> resident_bytes_ = 0;
  std::unique_ptr<Ports> ports_;
  std::unique_ptr<Exposer> exposer_;
};

}  // namespace expertd
