// A gRPC port: health, and on the main one also Experts, the Open Inference Protocol and
// reflection.
#pragma once

#include <grpcpp/grpcpp.h>

#include <atomic>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "net/listener.h"
#include "net/tls.h"
#include "server/rpc/dispatcher.h"
#include "server/rpc/experts.h"
#include "server/rpc/health.h"
#include "server/rpc/inference.h"
#include "server/rpc/local/local_port.h"
#include "server/rpc/reflection.h"

namespace expertd {

class RpcServer {
 public:
  struct Options {
    RequestPath* path = nullptr;  // It must outlive the server. Without it, only health is served.
    TlsFiles tls;
    int threads = 1;
    bool polls = false;
    // A Unix socket beside the port, and what holds its callers' memory. That must outlive the
    // server too.
    std::optional<Address> local_address;
    CallerMemory* caller_memory = nullptr;
  };

  // Health starts alive and not ready.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const Address& address,
                                                          const Options& options);

  // Gives replies a few seconds to leave, then ends every connection. Drain the engine first.
  ~RpcServer();
  RpcServer(const RpcServer&) = delete;
  RpcServer& operator=(const RpcServer&) = delete;

  int port() const { return listener_->port(); }
  bool accepting() const {
    return listener_->accepting() && (!local_port_ || local_port_->accepting());
  }
  std::optional<TlsExpiry> tls_expiry() const;

  // Whether the port's threads have answered the last ping. If so, it sends another.
  bool Ping();

  void SetHealth(Health health);

 private:
  RpcServer() = default;

  void AddServices(grpc::ServerBuilder& builder, RequestPath* path);
  void AcceptCalls(int threads, EventLoop::Manner manner);

  ServerSecurity security_;
  std::atomic<bool> ping_answered_ = true;
  HealthService health_;
  std::unique_ptr<ExpertsService> experts_;
  std::unique_ptr<InferenceService> inference_;
  std::unique_ptr<ReflectionService> reflection_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::optional<Dispatcher> dispatcher_;
  std::unique_ptr<Listener> listener_;
  std::unique_ptr<LocalPort> local_port_;
};

}  // namespace expertd
