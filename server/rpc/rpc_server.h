// The gRPC server: the Experts service, health and reflection on one port.
#pragma once

#include <grpcpp/grpcpp.h>

#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "server/rpc/service.h"

namespace expertd {

class RpcServer {
 public:
  // Health starts at NOT_SERVING. `service` must outlive the server.
  static absl::StatusOr<std::unique_ptr<RpcServer>> Start(const std::string& address,
                                                          ExpertsService& service, int threads);

  // Gives replies a few seconds to leave, then ends every connection. Drain the engine first.
  ~RpcServer();
  RpcServer(const RpcServer&) = delete;
  RpcServer& operator=(const RpcServer&) = delete;

  int port() const { return port_; }

  void SetServing(bool serving);

 private:
  explicit RpcServer(ExpertsService& service) : service_(service) {}

  ExpertsService& service_;
  int port_ = 0;
  std::vector<std::unique_ptr<grpc::ServerCompletionQueue>> queues_;
  std::unique_ptr<grpc::Server> server_;
  std::vector<std::jthread> threads_;
};

}  // namespace expertd
