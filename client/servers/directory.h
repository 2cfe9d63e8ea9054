// Chooses the servers for each request, from those that hold the pinned weights.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "base/mutex.h"
#include "base/size_band.h"
#include "client/overload/backoff.h"
#include "client/servers/pinned_weights.h"
#include "client/servers/placement.h"
#include "client/servers/roster.h"
#include "client/servers/throttle.h"
#include "client/servers/window.h"

namespace expertd {

// Between two questions to ClientOptions::interrupted.
inline constexpr auto kInterruptInterval = std::chrono::milliseconds(20);

// Thread-safe.
class Directory {
 public:
  // A ready server, and what it was known to hold when it was chosen.
  struct Server {
    std::shared_ptr<Peer> peer;
    Description description;
  };
  using Servers = std::vector<Server>;  // One for each shard, in the order of their experts.

  Directory(ClientOptions options, PinnedWeights pinned, std::shared_ptr<Roster> roster);
  ~Directory() { roster_->Close(); }

  const ClientOptions& options() const { return options_; }
  Window& window() { return window_; }
  RetryBudget& retry_budget() { return retry_budget_; }
  Throttle& ThrottleFor(std::int64_t tokens) { return *throttles_[SizeBandOf(tokens)]; }

  // It never waits. Of a shard's replicas it takes the one in `earlier` if it can, and last
  // `avoid` or one that seems frozen.
  absl::StatusOr<Servers> Choose(int layer, bool allow_partial, const Servers& earlier,
                                 const Peer* avoid);

  // Whether a later call to Choose may well succeed. A server that starts is not yet in the DNS.
  bool IsPassing(const absl::Status& failure) const {
    return absl::IsUnavailable(failure) || roster_->members().any_name;
  }

  // Asks every server again, and waits for their answers.
  absl::Status Describe(ModelInfo& info);

 private:
  // The servers at one moment.
  struct View {
    std::int64_t changes = -1;
    std::vector<ServerInfo> servers;
    bool current = false;   // Whether all have answered or failed.
    bool reached = false;   // Whether any has answered.
    absl::Status failure;   // The first of a server or a lookup, in full.
    absl::Status conflict;  // Why a ready server is ignored, if one is.
    bool in_doubt = false;  // Whether the conflict is between servers, in what is not pinned.
    // Those that are ready and hold the pinned weights.
    std::vector<std::shared_ptr<Peer>> peers;
    Descriptions descriptions;
    std::map<std::pair<int, bool>, std::vector<Shard>> shards;  // By layer and allow_partial.
  };

  // Brings the view up to date.
  void Look() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Pins what is new, and sorts the ready servers into those used and those ignored.
  void Admit(const std::vector<std::shared_ptr<Peer>>& peers, const Descriptions& descriptions)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<const std::vector<Shard>*> ShardsFor(int layer, bool allow_partial)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Summarize(ModelInfo& info) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const ClientOptions options_;
  const std::shared_ptr<Roster> roster_;
  const Clock::time_point latest_settling_;
  const std::size_t seed_;
  Window window_;
  RetryBudget retry_budget_;
  PerSizeBand<std::shared_ptr<Throttle>> throttles_;

  Mutex mutex_;
  // No server is used until all have had the time to answer, so that the quickest does not decide
  // which weights and numerics are kept to.
  bool settled_ ABSL_GUARDED_BY(mutex_) = false;
  PinnedWeights pinned_ ABSL_GUARDED_BY(mutex_);
  // The split of its experts that is kept to, by layer.
  std::map<int, Split> splits_ ABSL_GUARDED_BY(mutex_);
  // Those kept to, by layer, first expert and number of experts.
  std::map<std::tuple<int, int, int>, std::string> numerics_ ABSL_GUARDED_BY(mutex_);
  // By layer, the most experts that were ever at hand. Their servers are expected back.
  std::map<int, int> most_experts_ ABSL_GUARDED_BY(mutex_);
  View view_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd
