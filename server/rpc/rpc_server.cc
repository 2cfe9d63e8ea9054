#include "server/rpc/rpc_server.h"

#include <grpc/grpc.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server_posix.h>
#include <spdlog/spdlog.h>

#include <chrono>
#include <string>
#include <vector>

#include "base/status.h"
#include "proto/codec.h"

namespace expertd {
namespace {

constexpr auto kTimeToSendReplies = std::chrono::seconds(10);
// Idle connections close at once. Any other is cut after this.
constexpr auto kTimeToClose = std::chrono::milliseconds(500);

void Warn(const std::string& text) { spdlog::warn("{}", text); }

void SetLimits(grpc::ServerBuilder& builder, int message_bytes) {
  builder.SetMaxReceiveMessageSize(message_bytes);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);  // See proto/inflate.h.
  // Bounds the messages that are still arriving, and so not yet in the queue.
  constexpr std::size_t kBytesForConnections = 64 << 20;
  builder.SetResourceQuota(
      grpc::ResourceQuota().Resize(kBytesForConnections + std::size_t{4} * message_bytes));
  // Clients ping to notice a silent server. The server pings to free what a silent client holds.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 30'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, 20'000);
}

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(const Address& address,
                                                            const Options& options) {
  using Manner = EventLoop::Manner;
  // Never undone. After a large reply, gRPC's last shutdown can wait 10 s for a thread of its own.
  grpc_init();
  const bool is_main = options.path != nullptr;
  std::unique_ptr<RpcServer> rpc(new RpcServer());
  EXPERTD_ASSIGN_OR_RETURN(rpc->security_, ServerSecurityFrom(options.tls, Warn));
  int connections = is_main ? MostConnectionsOfMainPort() : MostConnectionsOfSidePort();
  if (options.local_address) connections /= 2;  // The socket gets the other half.
  EXPERTD_ASSIGN_OR_RETURN(rpc->listener_, Listener::Open({address, connections, Warn}));

  grpc::ServerBuilder builder;
  rpc->acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      rpc->security_.credentials);
  rpc->AddServices(builder, options.path);
  SetLimits(builder, is_main ? kMaxMessageBytes : 1 << 10);
  rpc->queue_ = builder.AddCompletionQueue();
  rpc->server_ = builder.BuildAndStart();
  if (!rpc->server_) return absl::InternalError("gRPC did not start on " + address.Text());
  const Manner manner = options.polls ? Manner::kPolling : Manner::kBlocking;
  rpc->AcceptCalls(options.threads, is_main ? manner : Manner::kPeriodic);
  if (!options.local_address) return rpc;
  const auto give_to_grpc = [server = rpc->server_.get()](FileDescriptor socket) {
    grpc::AddInsecureChannelFromFd(server, socket.Release());
  };
  EXPERTD_ASSIGN_OR_RETURN(
      rpc->local_port_,
      LocalPort::Open({*options.local_address, connections, Warn},
                      {*options.path, *options.caller_memory, options.polls, give_to_grpc}));
  return rpc;
}

void RpcServer::AddServices(grpc::ServerBuilder& builder, RequestPath* path) {
  builder.RegisterService(&health_);
  if (path == nullptr) return;
  experts_ = std::make_unique<ExpertsService>(*path);
  inference_ = std::make_unique<InferenceService>(*path);
  reflection_ = std::make_unique<ReflectionService>(std::vector<std::string>{
      v1::Experts::service_full_name(), inference::GRPCInferenceService::service_full_name(),
      grpc::health::v1::Health::service_full_name()});
  builder.RegisterService(experts_->methods());
  builder.RegisterService(inference_->methods());
  builder.RegisterService(reflection_.get());
}

void RpcServer::AcceptCalls(int threads, EventLoop::Manner manner) {
  Dispatcher& dispatcher = dispatcher_.emplace(*queue_, threads, manner);
  health_.AcceptCalls(dispatcher);
  if (experts_) experts_->AcceptCalls(dispatcher);
  if (inference_) inference_->AcceptCalls(dispatcher);
  if (reflection_) reflection_->AcceptCalls(dispatcher);
  listener_->Start([this](FileDescriptor socket) {
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
    connection.fd = socket.Release();
    acceptor_->HandleNewConnection(&connection);
  });
}

std::optional<TlsExpiry> RpcServer::tls_expiry() const {
  return security_.expiry ? std::optional(security_.expiry()) : std::nullopt;
}

bool RpcServer::Ping() {
  if (!dispatcher_ || !ping_answered_.exchange(false)) return false;
  dispatcher_->loop().Post([this] { ping_answered_ = true; });
  return true;
}

void RpcServer::SetHealth(Health health) {
  health_.Set(health);
  if (inference_) inference_->SetHealth(health.ForNewCallers());
}

RpcServer::~RpcServer() {
  if (!dispatcher_) return;
  dispatcher_->CloseCalls(kTimeToSendReplies);
  local_port_.reset();
  listener_.reset();
  server_->Shutdown(std::chrono::system_clock::now() + kTimeToClose);
}

}  // namespace expertd
