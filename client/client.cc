#include "expertd/client.h"

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <list>
#include <mutex>
#include <utility>

#include "base/status.h"
#include "client/pieces.h"
#include "expertd/v1/expertd.grpc.pb.h"
#include "proto/codec.h"

namespace expertd {
namespace {

using Deadline = std::chrono::system_clock::time_point;

constexpr std::size_t kPiecesInFlight = 4;

Deadline After(std::chrono::milliseconds time) {
  if (time > std::chrono::years(1)) return Deadline::max();  // Adding it could overflow.
  return std::chrono::system_clock::now() + time;
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

Status ToPublic(const absl::Status& status) {
  return {static_cast<StatusCode>(status.code()), std::string(status.message())};
}

std::shared_ptr<grpc::Channel> CreateChannel(const std::string& target) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);  // Each client has its own connection.
  return grpc::CreateCustomChannel(target, grpc::InsecureChannelCredentials(), arguments);
}

// One piece's call.
struct Exchange {
  std::int64_t piece = 0;
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncResponseReader> reader;
  grpc::ByteBuffer reply;
  grpc::Status status;
};

}  // namespace

class Client::Connection {
 public:
  explicit Connection(ClientOptions options)
      : options_(std::move(options)),
        channel_(CreateChannel(options_.target)),
        raw_stub_(channel_) {}

  Deadline NewDeadline() const { return After(options_.timeout); }

  absl::Status Describe(Deadline deadline, v1::DescribeResponse& description) {
    AwaitConnection(deadline);
    grpc::ClientContext context;
    context.set_deadline(deadline);
    EXPERTD_RETURN_IF_ERROR(
        FromGrpc(v1::Experts::NewStub(channel_)->Describe(&context, {}, &description)));
    const std::lock_guard lock(mutex_);
    if (fingerprint_.empty()) fingerprint_ = description.fingerprint();
    return absl::OkStatus();
  }

  absl::Status Forward(const ForwardCall& call, ForwardStats& stats) {
    const Deadline deadline = NewDeadline();
    EXPERTD_ASSIGN_OR_RETURN(const Pieces pieces, Pieces::Of(call));
    if (v1::DescribeResponse description; Fingerprint().empty()) {
      EXPERTD_RETURN_IF_ERROR(Describe(deadline, description));
    } else {
      AwaitConnection(deadline);
    }

    const std::string fingerprint = Fingerprint();
    grpc::CompletionQueue queue;
    std::list<Exchange> in_flight;
    absl::Status status;
    for (std::int64_t next = 0; true;) {
      for (; status.ok() && next < pieces.count() && in_flight.size() < kPiecesInFlight; ++next) {
        Exchange& exchange = in_flight.emplace_back();
        exchange.piece = next;
        exchange.context.set_deadline(deadline);
        Send(exchange, pieces.EncodeRequest(next, fingerprint), queue);
      }
      void* tag = nullptr;
      if (bool ok = false; in_flight.empty() || !queue.Next(&tag, &ok)) return status;
      const auto& ended = *static_cast<Exchange*>(tag);
      if (status.ok()) {
        status = ended.status.ok() ? pieces.DecodeReply(ended.piece, ended.reply, stats)
                                   : FromGrpc(ended.status);
        status = pieces.Locate(ended.piece, status);
      }
      in_flight.remove_if([&](const Exchange& exchange) { return &exchange == tag; });
      if (status.ok()) continue;
      for (Exchange& exchange : in_flight) exchange.context.TryCancel();
    }
  }

 private:
  // A first attempt to connect can fail by chance. If all do, the call that follows says why.
  void AwaitConnection(Deadline deadline) {
    channel_->WaitForConnected(std::min(deadline, After(options_.connect_timeout)));
  }

  std::string Fingerprint() {
    const std::lock_guard lock(mutex_);
    return fingerprint_;
  }

  void Send(Exchange& exchange, const grpc::ByteBuffer& request, grpc::CompletionQueue& queue) {
    exchange.reader =
        raw_stub_.PrepareUnaryCall(&exchange.context, forward_method_, request, &queue);
    exchange.reader->StartCall();
    exchange.reader->Finish(&exchange.reply, &exchange.status, &exchange);
  }

  const ClientOptions options_;
  const std::string forward_method_ =
      absl::StrCat("/", v1::Experts::service_full_name(), "/Forward");
  const std::shared_ptr<grpc::Channel> channel_;
  grpc::GenericStub raw_stub_;
  std::mutex mutex_;
  std::string fingerprint_;
};

std::string Status::ToString() const {
  return absl::Status(static_cast<absl::StatusCode>(code), message).ToString();
}

Client::Client(ClientOptions options)
    : connection_(std::make_unique<Connection>(std::move(options))) {}
Client::~Client() = default;
Client::Client(Client&&) noexcept = default;
Client& Client::operator=(Client&&) noexcept = default;

Status Client::Describe(ModelInfo& info) const {
  v1::DescribeResponse reply;
  const absl::Status status = connection_->Describe(connection_->NewDeadline(), reply);
  if (!status.ok()) return ToPublic(status);
  info = {.version = reply.version(),
          .family = reply.family(),
          .fingerprint = reply.fingerprint(),
          .device = reply.device(),
          .layers = {reply.layers().begin(), reply.layers().end()},
          .hidden_size = reply.hidden_size(),
          .expert_width = reply.expert_width(),
          .num_experts = reply.num_experts(),
          .top_k = reply.top_k(),
          .compute_dtype = static_cast<DType>(reply.compute_dtype()),
          .max_batch_tokens = reply.max_batch_tokens(),
          .max_message_bytes = reply.max_message_bytes(),
          .max_top_k = reply.max_top_k(),
          .first_expert = reply.first_expert(),
          .experts_held = reply.experts_held(),
          .latent_size = reply.latent_size(),
          .shared_width = reply.shared_width(),
          .needs_router_input = reply.needs_router_input(),
          .formats = {reply.formats().begin(), reply.formats().end()}};
  return {};
}

Status Client::Forward(const ForwardCall& call, ForwardStats* stats) const {
  ForwardStats measured;
  const absl::Status status = connection_->Forward(call, measured);
  if (stats != nullptr) *stats = measured;
  return ToPublic(status);
}

}  // namespace expertd
