// The servers behind a client's targets.
#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/mutex.h"
#include "client/servers/peer.h"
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
    bool any_name = false;  // Whether addresses may come and go.
  };

  // Fails if the targets are malformed or the TLS files unusable. It keeps itself alive until
  // Close.
  static absl::StatusOr<std::shared_ptr<Roster>> Open(const ClientOptions& options);

  // It does not wait for a lookup, which can take tens of seconds.
  void Close();

  Members members() const;

  // It grows whenever the members or any one's state change.
  std::int64_t changes() const { return *options_.changes; }

 private:
  Roster(const std::vector<Address>& targets, Peer::Options options);

  void KeepLookingUp();
  Members LookUp();
  void Update(Members members) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Peer::Options options_;
  std::map<Address, std::vector<Address>> targets_;  // With the last addresses found.
  mutable Mutex mutex_;
  std::condition_variable closing_;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  Members members_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd
