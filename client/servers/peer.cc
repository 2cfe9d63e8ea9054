#include "client/servers/peer.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "expertd/v1/expertd.grpc.pb.h"
#include "net/grpc_status.h"

namespace expertd {
namespace {

constexpr auto kTimeBetweenAttempts = std::chrono::milliseconds(100);
constexpr auto kDescribeTimeout = std::chrono::seconds(10);
constexpr auto kTimeBetweenProbes = std::chrono::milliseconds(250);
constexpr auto kTimeBetweenLocalLinks = std::chrono::seconds(5);
// The watch ends within this time, if the server really is.
constexpr auto kTimeTakenForFrozen = std::chrono::seconds(3);
constexpr double kLeastSilenceSeconds = 2;
constexpr double kMostSilenceSeconds = 20;

void AbortAll(std::span<const std::shared_ptr<Link>> links, const absl::Status& status) {
  for (const auto& link : links) {
    if (link) link->Abort(status);
  }
}

// Whether a HealthCheckResponse is status: SERVING. The generated class would clash with that of a
// program that has its own.
bool SaysServing(const grpc::ByteBuffer& message) {
  grpc::Slice bytes;
  return message.DumpToSingleSlice(&bytes).ok() &&
         std::string(bytes.begin(), bytes.end()) == "\x08\x01";
}

std::string WhyDown(const absl::Status& end_of_watch, bool is_local) {
  if (end_of_watch.ok()) return "the server has stopped";
  if (absl::IsUnimplemented(end_of_watch)) return "this is not an expertd server";
  const absl::string_view message = end_of_watch.message();
  // That is all that a server tells a client whose TLS it does not accept.
  const bool hung_up = absl::StrContains(message, "failed to connect") &&
                       !absl::StrContains(message, "refused") && !is_local;
  return absl::StrCat(
      message,
      hung_up ? " (do both sides use TLS, or neither, and trust each other's certificates?)" : "");
}

}  // namespace

struct Peer::Watch {
  grpc::ClientContext context;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call;
  grpc::ByteBuffer message;
  grpc::Status status;
};

Peer::Peer(Address address, Options options)
    : address_(std::move(address)),
      options_(std::move(options)),
      channel_(NewChannel(/*watched=*/true)) {}

Peer::~Peer() { AbortAll(links_, absl::CancelledError()); }

std::shared_ptr<Peer> Peer::Connect(const Address& address, Options options) {
  std::shared_ptr<Peer> peer(new Peer(address, std::move(options)));
  peer->StartWatch();
  return peer;
}

std::shared_ptr<grpc::Channel> Peer::NewChannel(bool watched) const {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  arguments.SetInt(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);  // See proto/inflate.h.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);  // Each channel has its own connection.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // The watched connection notices a silent server. On the others a ping can wait behind pieces.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, watched ? 1000 : 10'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, watched ? 2000 : 20'000);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  if (address_.IsLocal()) {
    const std::string uri =
        absl::StrReplaceAll(address_.Text(), {{"%", "%25"}, {"?", "%3F"}, {"#", "%23"}});
    return grpc::CreateCustomChannel(uri, grpc::InsecureChannelCredentials(), arguments);
  }
  if (!options_.tls_name.empty()) arguments.SetSslTargetNameOverride(options_.tls_name);
  return grpc::CreateCustomChannel((address_.IsIpv6() ? "ipv6:" : "ipv4:") + address_.Text(),
                                   options_.credentials, arguments);
}

void Peer::Close() {
  const MutexLock lock(mutex_);
  closed_ = true;
  if (const auto watch = watch_.lock()) watch->context.TryCancel();
}

Peer::State Peer::state() const {
  const MutexLock lock(mutex_);
  return state_;
}

void Peer::SetState(State state) {
  state_ = std::move(state);
  ++*options_.changes;
}

void Peer::StartWatch() {
  const MutexLock lock(mutex_);
  if (closed_) return;
  const auto watch = std::make_shared<Watch>();
  watch_ = watch;
  watch->context.set_initial_metadata_corked(true);
  watch->call = grpc::GenericStub(channel_).PrepareCall(
      &watch->context, "/grpc.health.v1.Health/Watch", ClientLoop().queue());
  watch->call->StartCall(nullptr);
  const grpc::Slice whole_server;
  watch->call->WriteLast(
      {&whole_server, 1}, {},
      ClientLoop().Tag([self = shared_from_this(), watch](bool) { self->ReadWatch(watch); }));
}

void Peer::ReadWatch(const std::shared_ptr<Watch>& watch) {
  const auto on_read = [this, self = shared_from_this(), watch](bool ok) {
    if (!ok) {
      return watch->call->Finish(&watch->status, ClientLoop().Tag([self, watch](bool) {
        self->OnWatchEnded(FromGrpc(watch->status));
      }));
    }
    {
      const MutexLock lock(mutex_);
      serving_ = SaysServing(watch->message);
      if (!*serving_) SetState({absl::UnavailableError("the server is not ready"), false, true});
      Describe();
    }
    ReadWatch(watch);
  };
  watch->call->Read(&watch->message, ClientLoop().Tag(on_read));
}

void Peer::OnWatchEnded(const absl::Status& status) {
  const absl::Status down = absl::UnavailableError(WhyDown(status, address_.IsLocal()));
  Links dropped;
  std::shared_ptr<LocalLink> dropped_local;
  {
    const MutexLock lock(mutex_);
    if (closed_) return;
    serving_.reset();
    ++question_;
    SetState({.status = down, .current = true});
    dropped.swap(links_);
    dropped_local.swap(local_link_);
    next_local_link_ = Clock::time_point::min();
  }
  // A server that has drained ends the watch with OK. Its last replies may still be on their way.
  if (!status.ok()) AbortAll(dropped, down);
  if (!status.ok() && dropped_local) dropped_local->Abort(down);
  ClientLoop().Post([self = shared_from_this()] { self->StartWatch(); }, kTimeBetweenAttempts);
}

void Peer::Refresh() {
  const MutexLock lock(mutex_);
  if (serving_.has_value()) Describe();
}

void Peer::Forget() {
  const MutexLock lock(mutex_);
  if (!serving_.has_value() || !state_.description) return;  // A new description is on its way.
  SetState({.status = absl::UnavailableError("the server has changed"), .reached = true});
  links_ = {};
  Describe();
}

void Peer::Describe() {
  struct Exchange {
    grpc::ClientContext context;
    v1::DescribeResponse description;
    grpc::Status status;
  };
  state_.current = false;
  ++*options_.changes;
  const auto exchange = std::make_shared<Exchange>();
  exchange->context.set_deadline(std::chrono::system_clock::now() + kDescribeTimeout);
  const auto on_answer = [this, self = shared_from_this(), exchange, question = ++question_](bool) {
    const MutexLock lock(mutex_);
    if (question != question_ || closed_) return;
    State state = {.status = FromGrpc(exchange->status), .current = true, .reached = true};
    if (serving_ != true) state.status.Update(absl::UnavailableError("the server is not ready"));
    if (state.status.ok()) {
      state.description = std::make_shared<v1::DescribeResponse>(exchange->description);
      GetLocalLink();
    } else if (serving_ == true) {
      ClientLoop().Post([self] { self->Refresh(); }, kTimeBetweenAttempts);
    }
    SetState(std::move(state));
  };
  v1::Experts::NewStub(channel_)
      ->AsyncDescribe(&exchange->context, {}, ClientLoop().queue())
      ->Finish(&exchange->description, &exchange->status, ClientLoop().Tag(on_answer));
}

std::shared_ptr<LocalLink> Peer::GetLocalLink() {
  if (!address_.IsLocal()) return nullptr;
  if ((!local_link_ || local_link_->ended()) && Clock::now() >= next_local_link_) {
    next_local_link_ = Clock::now() + kTimeBetweenLocalLinks;
    local_link_ = LocalLink::Open(address_.socket_path);
  }
  return local_link_;
}

void Peer::ScheduleProbes() {
  if (std::exchange(probes_are_scheduled_, true)) return;
  const auto probe = [weak = weak_from_this()] {
    if (const auto self = weak.lock()) self->ProbeLinks();
  };
  ClientLoop().Post(probe, kTimeBetweenProbes);
}

void Peer::ProbeLinks() {
  // On a slow network, a probe waits behind the requests, and its answer behind their replies.
  const double time_to_clear = 2 * static_cast<double>(bytes_in_flight_) / bytes_per_second_;
  const double patience = std::min(kLeastSilenceSeconds + time_to_clear, kMostSilenceSeconds);
  Links silent;
  {
    const MutexLock lock(mutex_);
    probes_are_scheduled_ = false;
    for (std::size_t i = 1; i < links_.size(); ++i) {
      const auto silence = links_[i] ? links_[i]->Probe(Clock::now()) : std::nullopt;
      if (!silence) continue;
      ScheduleProbes();
      if (Seconds(*silence) < patience) continue;
      silent[i].swap(links_[i]);
      bytes_per_second_ = kSlowestBytesPerSecond;  // In case the network has only become slow.
    }
  }
  AbortAll(silent, absl::UnavailableError("a connection to the server fell silent"));
}

Peer::Lease::Lease(std::shared_ptr<Peer> peer, std::optional<int> stripe,
                   std::span<const OutgoingTensor> inputs, const LocalRequest::Outputs& outputs)
    : peer_(std::move(peer)) {
  ++peer_->load_;
  const MutexLock lock(peer_->mutex_);
  if (const auto link = peer_->GetLocalLink())
    local_ = LocalRequest::Reserve(link, inputs, outputs);
  if (local_) return;
  for (const OutgoingTensor& input : inputs) bytes_ += std::ssize(input.data);
  Links& links = peer_->links_;
  const auto requests = [](const auto& link) { return link ? link->requests() : 0; };
  const auto link =
      stripe ? links.begin() + 1 + *stripe : std::ranges::min_element(links, {}, requests);
  const bool watched = link == links.begin();
  if (!*link) *link = std::make_shared<Link>(watched ? peer_->channel_ : peer_->NewChannel(false));
  if (!watched) peer_->ScheduleProbes();
  link_ = *link;
  stream_ = link_->AddRequest(/*single=*/!peer_->options_.streams);
  peer_->bytes_in_flight_ += bytes_;
}

Peer::Lease::~Lease() {
  if (link_) link_->RemoveRequest();
  --peer_->load_;
  peer_->bytes_in_flight_ -= bytes_;
}

void Peer::Lease::Cancel(std::uint64_t id) const {
  if (local_) return local_->Cancel();
  stream_->Cancel(id);
}

void Peer::Lease::RecordExpiry() const {
  if (peer_->last_reply_.load() < start_) peer_->frozen_until_ = Clock::now() + kTimeTakenForFrozen;
}

void Peer::Lease::RecordReply(double server_seconds) const {
  const Clock::time_point now = Clock::now();
  peer_->last_reply_ = now;
  peer_->frozen_until_ = Clock::time_point();
  if (local_) return;
  link_->RecordReply(now);
  const double seconds = Seconds(now - start_) - server_seconds;
  if (seconds > 0 && bytes_ > 0) peer_->bytes_per_second_ = static_cast<double>(bytes_) / seconds;
}

}  // namespace expertd
