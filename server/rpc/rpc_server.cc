#include "server/rpc/rpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>

#include <chrono>

#include "base/status.h"
#include "proto/codec.h"

namespace expertd {
namespace {

constexpr auto kTimeToSendReplies = std::chrono::seconds(10);
// Idle connections close at once. A health Watch or a reflection stream is cut after this.
constexpr auto kTimeToClose = std::chrono::milliseconds(500);

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(const std::string& address,
                                                            ExpertsService& service, int threads) {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  std::unique_ptr<RpcServer> rpc(new RpcServer(service));
  grpc::ServerBuilder builder;
  builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &rpc->port_);
  // By default a second server, perhaps with another model, would silently share the port.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.SetMaxReceiveMessageSize(kMaxMessageBytes);
  builder.RegisterService(&service);
  for (int i = 0; i < threads; ++i) rpc->queues_.push_back(builder.AddCompletionQueue());
  rpc->server_ = builder.BuildAndStart();
  if (!rpc->server_) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", address,
                     ": the port is in use, or the address is not this machine's"));
  }
  rpc->SetServing(false);
  for (const auto& queue : rpc->queues_) {
    service.AwaitCalls(*queue);
    rpc->threads_.emplace_back(ExpertsService::Serve, std::ref(*queue));
  }
  return rpc;
}

RpcServer::~RpcServer() {
  if (!server_) return;
  service_.AwaitIdle(kTimeToSendReplies);
  server_->Shutdown(std::chrono::system_clock::now() + kTimeToClose);
  for (const auto& queue : queues_) queue->Shutdown();
}

void RpcServer::SetServing(bool serving) {
  for (const char* name : {"", v1::Experts::service_full_name()}) {
    server_->GetHealthCheckService()->SetServingStatus(name, serving);
  }
}

}  // namespace expertd
