#include "client/directory.h"

#include <algorithm>
#include <random>
#include <thread>
#include <tuple>

#include "base/status.h"
#include "client/public_status.h"

namespace expertd {
namespace {

// A server that has neither answered nor failed by then is left out for the time being.
constexpr auto kTimeToHearAll = std::chrono::seconds(1);

ModelInfo InfoOf(const v1::DescribeResponse& reply) {
  return {.version = reply.version(),
          .family = reply.family(),
          .fingerprint = reply.fingerprint(),
          .device = reply.device(),
          .hidden_size = reply.hidden_size(),
          .expert_width = reply.expert_width(),
          .num_experts = reply.num_experts(),
          .top_k = reply.top_k(),
          .compute_dtype = static_cast<DType>(reply.compute_dtype()),
          .max_batch_tokens = reply.max_batch_tokens(),
          .max_message_bytes = reply.max_message_bytes(),
          .max_top_k = reply.max_top_k(),
          .experts_held = reply.num_experts(),
          .latent_size = reply.latent_size(),
          .shared_width = reply.shared_width(),
          .needs_router_input = reply.needs_router_input(),
          .formats = {reply.formats().begin(), reply.formats().end()}};
}

ServerInfo InfoOf(const Peer& peer, const Peer::State& state) {
  ServerInfo info = {.address = peer.address().Text(), .status = ToPublic(state.status)};
  if (const auto& held = state.description) {
    info.fingerprint = held->fingerprint();
    info.layers = {held->layers().begin(), held->layers().end()};
    info.first_expert = held->first_expert();
    info.experts_held = held->experts_held();
  }
  return info;
}

int ExpertsOf(const std::vector<Shard>& shards) {
  int experts = 0;
  for (const Shard& shard : shards) experts += shard.experts;
  return experts;
}

}  // namespace

Directory::Directory(ClientOptions options, std::shared_ptr<Roster> roster)
    : options_(std::move(options)),
      roster_(std::move(roster)),
      seed_(std::random_device()()),
      fingerprint_(options_.fingerprint) {}

void Directory::Look() {
  const std::int64_t changes = roster_->changes();
  if (changes == view_.changes && !fingerprint_.empty()) return;
  const Roster::Members members = roster_->members();
  view_ = {.changes = changes, .current = members.looked_up, .failure = members.lookup};
  if (!members.looked_up) view_.failure = absl::UnavailableError("the DNS has not answered");
  std::vector<Peer::State> states;
  for (const auto& peer : members.peers) {
    const Peer::State& state = states.emplace_back(peer->state());
    view_.servers.push_back(InfoOf(*peer, state));
    view_.current = view_.current && state.current;
    view_.reached = view_.reached || state.reached;
    view_.failure.Update(About(peer->address().Text(), state.status));
  }
  if (fingerprint_.empty()) Pin();
  if (fingerprint_.empty()) return;
  for (std::size_t i = 0; i < states.size(); ++i) {
    const auto& description = states[i].description;
    if (!description) continue;
    if (description->fingerprint() != fingerprint_) {
      view_.conflict.Update(absl::FailedPreconditionError(absl::StrCat(
          "fingerprint: ", view_.servers[i].address, " holds the checkpoint ",
          description->fingerprint(), ", and this client uses ", OneLine(fingerprint_))));
      continue;
    }
    view_.peers.push_back(members.peers[i]);
    view_.descriptions.push_back(description);
  }
}

void Directory::Pin() {
  if (!view_.current && Clock::now() < created_ + kTimeToHearAll) return;
  const ServerInfo* first = nullptr;
  for (const ServerInfo& server : view_.servers) {
    if (!server.status.ok()) continue;
    if (first == nullptr) first = &server;
    if (server.fingerprint == first->fingerprint) continue;
    view_.conflict = absl::FailedPreconditionError(absl::StrCat(
        "fingerprint: ", first->address, " holds the checkpoint ", first->fingerprint, " and ",
        server.address, " holds ", server.fingerprint, "; give the fingerprint of the one to use"));
    return;
  }
  if (first != nullptr) fingerprint_ = first->fingerprint;
}

absl::StatusOr<const std::vector<Shard>*> Directory::ShardsFor(int layer, bool allow_partial) {
  const std::pair key(layer, allow_partial);
  if (const auto found = view_.shards.find(key); found != view_.shards.end()) return &found->second;
  if (fingerprint_.empty() && !view_.conflict.ok()) return view_.conflict;

  // While a server is away, what is missing may be its part, so no partial sum will do.
  const bool all_here = view_.failure.ok() && !fingerprint_.empty();
  auto shards = ShardsOf(view_.descriptions, layer, allow_partial && all_here);
  if (shards.ok()) {
    const int experts = ExpertsOf(*shards);
    int& most = most_experts_[layer];
    if (experts < most) {
      return absl::UnavailableError(absl::StrCat("the servers hold only ", experts, " of the ",
                                                 most, " experts of layer ", layer,
                                                 " that they held before"));
    }
    most = experts;
    return &(view_.shards[key] = *std::move(shards));
  }
  if (all_here && !view_.conflict.ok()) {
    if (view_.peers.empty()) return view_.conflict;
    return absl::FailedPreconditionError(
        absl::StrCat(shards.status().message(), "; ", view_.conflict.message()));
  }
  if (all_here && !most_experts_.contains(layer)) return shards.status();
  if (view_.peers.empty()) return absl::UnavailableError(view_.failure.message());
  return absl::UnavailableError(
      absl::StrCat(shards.status().message(), all_here ? "" : "; ", view_.failure.message()));
}

absl::StatusOr<Directory::Route> Directory::Choose(int layer, bool allow_partial,
                                                   const Route& earlier, const Peer* avoid) {
  const std::lock_guard lock(mutex_);
  Look();
  EXPERTD_ASSIGN_OR_RETURN(const auto* shards, ShardsFor(layer, allow_partial));
  // Of equally busy replicas a client keeps to one, so that its calls stay in a convoy there, and
  // moves to the next each second, so that a new one gets its share.
  const std::size_t turn = seed_ + Clock::now().time_since_epoch() / std::chrono::seconds(1);
  Route route = {.fingerprint = fingerprint_};
  for (const Shard& shard : *shards) {
    const std::size_t count = shard.replicas.size();
    const auto peer_at = [&](std::size_t i) -> const std::shared_ptr<Peer>& {
      return view_.peers[shard.replicas[(turn + i) % count]];
    };
    const auto cost = [&](std::size_t i) {
      return std::tuple(peer_at(i).get() == avoid,
                        std::ranges::count(earlier.peers, peer_at(i)) == 0, peer_at(i)->load());
    };
    std::size_t best = 0;
    for (std::size_t i = 1; i < count; ++i) best = cost(i) < cost(best) ? i : best;
    route.peers.push_back(peer_at(best));
  }
  return route;
}

absl::Status Directory::Describe(ModelInfo& info) {
  const EventLoop::Demand demand = ClientLoop().Need(1);
  for (const auto& peer : roster_->members().peers) peer->Refresh();
  const Clock::time_point start = Clock::now();
  const Clock::time_point end = After(start, std::min(options_.timeout, options_.connect_timeout));
  while (true) {
    std::unique_lock lock(mutex_);
    Look();
    const Clock::time_point now = Clock::now();
    const bool heard = view_.current || (now > start + kTimeToHearAll && !view_.peers.empty());
    if ((view_.reached && heard) || now >= end) return Summarize(info);
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

absl::Status Directory::Summarize(ModelInfo& info) {
  info = view_.peers.empty() ? ModelInfo() : InfoOf(*view_.descriptions.front());
  info.servers = view_.servers;
  if (view_.peers.empty()) return view_.conflict.ok() ? view_.failure : view_.conflict;
  info.layers = LayersOf(view_.descriptions);
  for (const auto& held : view_.descriptions) info.weight_bytes += held->weight_bytes();
  for (const int layer : info.layers) {
    EXPERTD_ASSIGN_OR_RETURN(const auto shards,
                             ShardsOf(view_.descriptions, layer, /*allow_partial=*/true));
    const int held = ExpertsOf(shards);
    if (held >= info.experts_held) continue;
    info.first_expert = shards.front().first_expert;
    info.experts_held = held;
  }
  return absl::OkStatus();
}

}  // namespace expertd
