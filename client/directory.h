// Chooses the servers for each request, from those that hold one checkpoint.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "client/placement.h"
#include "client/roster.h"
#include "client/window.h"

namespace expertd {

// Thread-safe.
class Directory {
 public:
  struct Route {
    std::vector<std::shared_ptr<Peer>> peers;  // One for each shard, in the order of their experts.
    std::string fingerprint;
  };

  Directory(ClientOptions options, std::shared_ptr<Roster> roster);
  ~Directory() { roster_->Close(); }

  const ClientOptions& options() const { return options_; }
  Window& window() { return window_; }

  // It never waits. Of a shard's replicas it takes the one in `earlier` if it can, and `avoid`
  // last.
  absl::StatusOr<Route> Choose(int layer, bool allow_partial, const Route& earlier,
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
    absl::Status conflict;  // Set if the checkpoint is not the pinned one, or is in doubt.
    // Those that are ready and hold the pinned checkpoint.
    std::vector<std::shared_ptr<Peer>> peers;
    Descriptions descriptions;
    std::map<std::pair<int, bool>, std::vector<Shard>> shards;  // By layer and allow_partial.
  };

  void Look();
  void Pin();
  absl::StatusOr<const std::vector<Shard>*> ShardsFor(int layer, bool allow_partial);
  absl::Status Summarize(ModelInfo& info);

  const ClientOptions options_;
  const std::shared_ptr<Roster> roster_;
  const Clock::time_point created_ = Clock::now();
  const std::size_t seed_;
  Window window_;

  std::mutex mutex_;
  std::string fingerprint_;
  // By layer, the most experts that were ever at hand. Their servers are expected back.
  std::map<int, int> most_experts_;
  View view_;
};

}  // namespace expertd
