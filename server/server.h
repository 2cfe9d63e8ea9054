// The whole server: a model on a backend, behind an engine, gRPC and a metrics port.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "server/address.h"
#include "server/checkpoint/checkpoint.h"
#include "server/engine/buffer_pool.h"
#include "server/engine/engine.h"
#include "server/metrics/exposer.h"
#include "server/metrics/metrics.h"

namespace expertd {

class ExpertsService;
class RpcServer;

class Server {
 public:
  struct Options {
    std::vector<int> layers;             // Some of the model's, ascending.
    std::optional<ExpertRange> experts;  // By default, all.
    Address listen;
    Address metrics_listen;
    int max_batch_tokens = 0;
    std::int64_t queue_bytes = 0;
    int rpc_threads = 1;
    // Called once, on the device thread. By then health says NOT_SERVING.
    std::function<void()> on_device_lost = [] {};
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

  // Turns health to NOT_SERVING and finishes what was accepted. Fails if the device was lost.
  absl::Status Drain();

  // With the ports that were bound.
  const Options& options() const { return options_; }

 private:
  Server(Model model, std::unique_ptr<Backend> backend, Options options);

  absl::Status Open();
  absl::Status WarmUp();

  Model model_;
  std::unique_ptr<Backend> backend_;
  Options options_;
  Residency residency_;
  std::shared_ptr<BufferPool> pool_;
  Metrics metrics_;
  Engine engine_;
  std::optional<Exposer> exposer_;
  std::unique_ptr<ExpertsService> service_;
  std::unique_ptr<RpcServer> rpc_;
};

}  // namespace expertd
