// The servers behind a client's targets.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "client/peer.h"
#include "expertd/client.h"

namespace expertd {

// Has a Peer for each address behind each target. gRPC's own resolver would not do: it hides the
// addresses, and looks a name up again only when a connection fails. Thread-safe.
class Roster {
 public:
  struct Members {
    std::vector<std::shared_ptr<Peer>> peers;  // By address.
    absl::Status lookup;                       // Why a target has no address, if one has none.
    bool looked_up = false;
  };

  // Fails if the targets are malformed or the TLS files unusable.
  static absl::StatusOr<std::unique_ptr<Roster>> Create(const ClientOptions& options);
  ~Roster();
  Roster(const Roster&) = delete;
  Roster& operator=(const Roster&) = delete;

  Members members() const;

  // It grows whenever the members or any one's state change.
  std::int64_t changes() const { return *options_.changes; }

 private:
  Roster(const std::vector<Address>& targets, Peer::Options options);

  void KeepLookingUp(const std::stop_token& stop);
  void Update(const absl::Status& lookup);

  const Peer::Options options_;
  std::map<Address, std::vector<Address>> targets_;  // With the last addresses found.
  mutable std::mutex mutex_;
  Members members_;
  std::jthread thread_;
};

}  // namespace expertd
