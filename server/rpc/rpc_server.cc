#include "server/rpc/rpc_server.h"

#include <grpc/grpc.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/resource_quota.h>

#include <chrono>
#include <vector>

#include "base/status.h"
#include "proto/codec.h"

namespace expertd {
namespace {

constexpr auto kTimeToSendReplies = std::chrono::seconds(10);
// Idle connections close at once. A reflection stream is cut after this.
constexpr auto kTimeToClose = std::chrono::milliseconds(500);

// Keeps reflection, which gRPC adds to every server of a process, off this one.
class NoPlugins final : public grpc::ServerBuilderOption {
  void UpdateArguments(grpc::ChannelArguments* /*arguments*/) override {}
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* plugins) override {
    plugins->clear();
  }
};

void SetLimits(grpc::ServerBuilder& builder, int message_bytes) {
  // By default a second server, perhaps with another model, would silently share the port.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.SetMaxReceiveMessageSize(message_bytes);
  // Bounds the messages that are still arriving, and so not yet in the queue.
  constexpr std::size_t kBytesForConnections = 64 << 20;
  builder.SetResourceQuota(
      grpc::ResourceQuota().Resize(kBytesForConnections + std::size_t{4} * message_bytes));
  // Clients ping to notice a silent server. The server pings to free what a silent client holds.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 30'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000);
}

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(const Options& options) {
  using Manner = EventLoop::Manner;
  // Never undone. After a large reply, gRPC's last shutdown can wait 10 s for a thread of its own.
  grpc_init();
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  std::unique_ptr<RpcServer> rpc(new RpcServer());
  grpc::ServerBuilder builder;
  EXPERTD_ASSIGN_OR_RETURN(const auto credentials, ServerCredentialsFrom(options.tls));
  builder.AddListeningPort(options.address, credentials, &rpc->port_);
  builder.RegisterService(&rpc->health_);
  Manner manner = options.polls ? Manner::kPolling : Manner::kBlocking;
  if (options.path != nullptr) {
    rpc->experts_ = std::make_unique<ExpertsService>(*options.path);
    rpc->inference_ = std::make_unique<InferenceService>(*options.path);
    builder.RegisterService(rpc->experts_->methods());
    builder.RegisterService(rpc->inference_->methods());
    SetLimits(builder, kMaxMessageBytes);
  } else {
    builder.SetOption(std::make_unique<NoPlugins>());
    SetLimits(builder, 1 << 10);
    manner = Manner::kPeriodic;
  }
  rpc->queue_ = builder.AddCompletionQueue();
  rpc->server_ = builder.BuildAndStart();
  if (!rpc->server_) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", options.address,
                     ": the port is in use, or the address is not this machine's"));
  }
  Dispatcher& dispatcher = rpc->dispatcher_.emplace(*rpc->queue_, options.threads, manner);
  rpc->health_.AcceptCalls(dispatcher);
  if (rpc->experts_) rpc->experts_->AcceptCalls(dispatcher);
  if (rpc->inference_) rpc->inference_->AcceptCalls(dispatcher);
  return rpc;
}

void RpcServer::SetHealth(Health health) {
  health_.Set(health);
  if (inference_) inference_->SetHealth(health);
}

RpcServer::~RpcServer() {
  if (!dispatcher_) return;
  dispatcher_->CloseCalls(kTimeToSendReplies);
  server_->Shutdown(std::chrono::system_clock::now() + kTimeToClose);
}

}  // namespace expertd
