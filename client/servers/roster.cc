#include "client/servers/roster.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/file_descriptor.h"
#include "base/status.h"
#include "net/tls.h"

namespace expertd {
namespace {

constexpr auto kLookupInterval = std::chrono::seconds(5);
constexpr auto kLookupIntervalAfterFailure = std::chrono::seconds(1);

void Warn(const std::string& text) { WriteAll(STDERR_FILENO, "expertd: " + text + "\n"); }

}  // namespace

absl::StatusOr<std::shared_ptr<Roster>> Roster::Open(const ClientOptions& options) {
  std::vector<Address> targets;
  for (const absl::string_view text : absl::StrSplit(options.target, ',')) {
    EXPERTD_ASSIGN_OR_RETURN(targets.emplace_back(),
                             Address::ParseTarget(std::string(absl::StripAsciiWhitespace(text))));
  }
  Peer::Options peers = {.tls_name = options.tls_server_name,
                         .streams = options.streams,
                         .changes = std::make_shared<std::atomic<std::int64_t>>(0)};
  EXPERTD_ASSIGN_OR_RETURN(peers.credentials, ChannelCredentialsFrom(options.tls, Warn));
  std::shared_ptr<Roster> roster(new Roster(targets, std::move(peers)));
  std::thread(&Roster::KeepLookingUp, roster).detach();
  return roster;
}

Roster::Roster(const std::vector<Address>& targets, Peer::Options options)
    : options_(std::move(options)) {
  for (const Address& target : targets) targets_.try_emplace(target);
}

void Roster::Close() {
  const MutexLock lock(mutex_);
  closed_ = true;
  closing_.notify_one();
  for (const auto& peer : members_.peers) peer->Close();
}

Roster::Members Roster::members() const {
  const MutexLock lock(mutex_);
  return members_;
}

void Roster::KeepLookingUp() {
  while (true) {
    const Members found = LookUp();
    MutexLock lock(mutex_);
    if (closed_) return;
    Update(found);
    const auto interval = found.lookup.ok() ? kLookupInterval : kLookupIntervalAfterFailure;
    if (!found.any_name) return;
    const Clock::time_point next = Clock::now() + interval;
    while (!closed_ && Clock::now() < next) lock.WaitUntil(closing_, next);
    if (closed_) return;
  }
}

Roster::Members Roster::LookUp() {
  Members members = {.looked_up = true};
  for (auto& [target, addresses] : targets_) {
    // After a failure the old addresses stay: the servers are likelier to be up than the DNS.
    const absl::StatusOr<std::vector<Address>> found = target.Resolve();
    if (found.ok()) addresses = *found;
    // A host with both kinds is one server, which may well listen on IPv4 alone.
    if (!std::ranges::all_of(addresses, &Address::IsIpv6)) {
      std::erase_if(addresses, std::mem_fn(&Address::IsIpv6));
    }
    if (addresses.empty()) members.lookup.Update(found.status());
    members.any_name = members.any_name || addresses != std::vector{target};
  }
  return members;
}

void Roster::Update(Members members) {
  std::map<Address, std::shared_ptr<Peer>> old;
  for (const auto& peer : members_.peers) old[peer->address()] = peer;
  std::map<Address, std::shared_ptr<Peer>> wanted;
  for (const auto& [target, addresses] : targets_) {
    for (const Address& address : addresses) {
      if (wanted.insert(old.extract(address)).inserted || wanted.contains(address)) continue;
      Peer::Options options = options_;
      if (options.tls_name.empty() && address != target) options.tls_name = target.host;
      wanted[address] = Peer::Connect(address, std::move(options));
    }
  }
  for (const auto& [address, peer] : old) peer->Close();
  for (const auto& [address, peer] : wanted) members.peers.push_back(peer);
  members_ = std::move(members);
  ++*options_.changes;
}

}  // namespace expertd
