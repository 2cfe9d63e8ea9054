// A gRPC port: health, and on the main one also Experts, the Open Inference Protocol and
// reflection.
#pragma once

#include <grpcpp/grpcpp.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "net/tls.h"
#include "server/rpc/dispatcher.h"
#include "server/rpc/experts.h"
#include "server/rpc/health.h"
#include "server/rpc/inference.h"

namespace expertd {

class RpcServer {
 public:
  struct Options {
    std::string address;
    RequestPath* path = nullptr;  // It must outlive the server. Without it, only health is served.
    TlsFiles tls;
    int threads = 1;
    bool polls = false;
  };

  // Health starts alive and not ready.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const Options& options);

  // Gives replies a few seconds to leave, then ends every connection. Drain the engine first.
  ~RpcServer();
  RpcServer(const RpcServer&) = delete;
  RpcServer& operator=(const RpcServer&) = delete;

  int port() const { return port_; }

  void SetHealth(Health health);

 private:
  RpcServer() = default;

  int port_ = 0;
  HealthService health_;
  std::unique_ptr<ExpertsService> experts_;
  std::unique_ptr<InferenceService> inference_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::optional<Dispatcher> dispatcher_;
};

}  // namespace expertd
