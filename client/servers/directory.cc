#include "client/servers/directory.h"

#include <algorithm>
#include <optional>
#include <random>
#include <thread>
#include <tuple>

#include "base/status.h"
#include "client/public_status.h"

namespace expertd {
namespace {

// A server that has neither answered nor failed by then is left out for the time being.
constexpr auto kTimeToHearAll = std::chrono::seconds(1);

// How long a new client waits for all its servers. Its first call must have time left.
Clock::duration TimeToSettle(const ClientOptions& options) {
  return std::min<std::chrono::milliseconds>(
      {kTimeToHearAll, options.timeout / 2, options.connect_timeout / 2});
}

ServerInfo InfoOf(const Peer& peer, const Peer::State& state) {
  ServerInfo info = {.address = peer.address().Text(), .status = ToPublic(state.status)};
  if (state.description) CopyFields(*state.description, info);
  return info;
}

}  // namespace

Directory::Directory(ClientOptions options, PinnedWeights pinned, std::shared_ptr<Roster> roster)
    : options_(std::move(options)),
      roster_(std::move(roster)),
      latest_settling_(Clock::now() + TimeToSettle(options_)),
      seed_(std::random_device()()),
      pinned_(std::move(pinned)) {
  for (auto& throttle : throttles_) throttle = std::make_shared<Throttle>();
}

void Directory::Look() {
  const std::int64_t changes = roster_->changes();
  if (changes == view_.changes && settled_) return;
  const Roster::Members members = roster_->members();
  view_ = {.changes = changes, .current = members.looked_up, .failure = members.lookup};
  if (!members.looked_up) view_.failure = absl::UnavailableError("the DNS has not answered");
  Descriptions descriptions;
  for (const auto& peer : members.peers) {
    const Peer::State state = peer->state();
    descriptions.push_back(state.description);
    view_.servers.push_back(InfoOf(*peer, state));
    view_.current = view_.current && state.current;
    view_.reached = view_.reached || state.reached;
    view_.failure.Update(About(peer->address().Text(), state.status));
  }
  settled_ = settled_ || (view_.current && view_.reached) || Clock::now() >= latest_settling_;
  if (settled_) Admit(members.peers, descriptions);
}

void Directory::Admit(const std::vector<std::shared_ptr<Peer>>& peers,
                      const Descriptions& descriptions) {
  std::vector<PinnedWeights::Server> ready;
  for (std::size_t i = 0; i < peers.size(); ++i) {
    if (descriptions[i]) ready.push_back({view_.servers[i].address, descriptions[i]});
  }
  const absl::Status doubt = pinned_.Adopt(ready);
  view_.conflict = doubt;
  view_.in_doubt = !doubt.ok();
  for (std::size_t i = 0; i < peers.size(); ++i) {
    if (!descriptions[i]) continue;
    ServerInfo& server = view_.servers[i];
    if (const auto mismatch = pinned_.Compare(*descriptions[i])) {
      server.ignored_because = "it holds " + mismatch->holds;
      view_.conflict.Update(absl::FailedPreconditionError(
          absl::StrCat(mismatch->field, ": ", server.address, " holds ", mismatch->holds)));
    } else if (!pinned_.Covers(*descriptions[i])) {
      server.ignored_because = std::string(doubt.message());
    } else {
      view_.peers.push_back(peers[i]);
      view_.descriptions.push_back(descriptions[i]);
    }
  }
}

absl::StatusOr<const std::vector<Shard>*> Directory::ShardsFor(int layer, bool allow_partial) {
  const std::pair key(layer, allow_partial);
  if (const auto found = view_.shards.find(key); found != view_.shards.end()) return &found->second;
  if (view_.in_doubt && view_.peers.empty()) return view_.conflict;

  // While a server is away, what is missing may be its part, so no partial sum will do.
  const bool all_here = view_.failure.ok() && settled_ && view_.reached;
  const auto kept = splits_.find(layer);
  auto shards = ShardsOf(view_.descriptions, layer, allow_partial && all_here,
                         kept == splits_.end() ? Split() : kept->second);
  if (shards.ok()) {
    const int experts = ExpertsOf(*shards);
    int& most = most_experts_[layer];
    if (experts < most) {
      return absl::UnavailableError(absl::StrCat("the servers hold only ", experts, " of the ",
                                                 most, " experts of layer ", layer,
                                                 " that they held before"));
    }
    most = experts;
    splits_[layer] = SplitOf(*shards);
    for (Shard& shard : *shards) {
      KeepOneKind(view_.descriptions, shard, numerics_[{layer, shard.first_expert, shard.experts}]);
    }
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

absl::StatusOr<Directory::Servers> Directory::Choose(int layer, bool allow_partial,
                                                     const Servers& earlier, const Peer* avoid) {
  const MutexLock lock(mutex_);
  Look();
  EXPERTD_ASSIGN_OR_RETURN(const auto* shards, ShardsFor(layer, allow_partial));
  // Of equally busy replicas a client prefers those on its host. It keeps to one, so that its calls
  // stay in a convoy there, and moves to the next each second, so that a new one gets its share.
  const Clock::time_point now = Clock::now();
  const std::size_t turn = seed_ + now.time_since_epoch() / std::chrono::seconds(1);
  Servers chosen;
  for (const Shard& shard : *shards) {
    std::size_t best = 0;
    std::optional<std::tuple<bool, bool, int, bool>> least_cost;
    for (std::size_t i = 0; i < shard.replicas.size(); ++i) {
      const std::size_t replica = shard.replicas[(turn + i) % shard.replicas.size()];
      const std::shared_ptr<Peer>& peer = view_.peers[replica];
      const bool is_new = !std::ranges::contains(earlier, peer, &Server::peer);
      const std::tuple cost(peer.get() == avoid || peer->SeemsFrozen(now), is_new, peer->load(),
                            !peer->address().IsLocal());
      if (least_cost && cost >= *least_cost) continue;
      least_cost = cost;
      best = replica;
    }
    chosen.push_back({view_.peers[best], view_.descriptions[best]});
  }
  return chosen;
}

absl::Status Directory::Describe(ModelInfo& info) {
  const EventLoop::Demand demand = ClientLoop().Need(1);
  for (const auto& peer : roster_->members().peers) peer->Refresh();
  const Clock::time_point start = Clock::now();
  const Clock::time_point end = After(start, std::min(options_.timeout, options_.connect_timeout));
  Clock::time_point next_question = start + kInterruptInterval;
  while (true) {
    MutexLock lock(mutex_);
    Look();
    const Clock::time_point now = Clock::now();
    const bool heard = view_.current || (now > start + kTimeToHearAll && !view_.peers.empty());
    if ((view_.reached && heard) || now >= end) return Summarize(info);
    lock.Unlock();
    if (options_.interrupted && now >= next_question) {
      if (options_.interrupted()) return absl::CancelledError("the caller was interrupted");
      next_question = now + kInterruptInterval;
    }
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

absl::Status Directory::Summarize(ModelInfo& info) {
  info = {.servers = view_.servers};
  if (view_.peers.empty()) return view_.conflict.ok() ? view_.failure : view_.conflict;
  CopyFields(*view_.descriptions.front(), info);
  info.first_expert = 0;
  info.experts_held = info.num_experts;
  info.weight_bytes = 0;
  info.layers = LayersOf(view_.descriptions);
  for (const auto& held : view_.descriptions) info.weight_bytes += held->weight_bytes();
  // A server of an earlier version does not list the model's layers.
  for (const auto& held : view_.descriptions) {
    if (held->model_layers().empty()) continue;
    info.model_layers.assign(held->model_layers().begin(), held->model_layers().end());
  }
  info.missing_layers = info.model_layers;
  for (const int layer : info.layers) {
    const std::vector<Shard> shards = BestShards(view_.descriptions, layer);
    const int held = ExpertsOf(shards);
    if (held == info.num_experts) {
      info.digests[layer] = pinned_.DigestOf(layer);
      std::erase(info.missing_layers, layer);
    }
    if (held >= info.experts_held) continue;
    info.first_expert = shards.front().first_expert;
    info.experts_held = held;
  }
  return absl::OkStatus();
}

}  // namespace expertd
