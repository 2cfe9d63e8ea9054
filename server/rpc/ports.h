// A server's gRPC ports, and the health that they report.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "base/mutex.h"
#include "base/periodic_task.h"
#include "net/address.h"
#include "server/rpc/rpc_server.h"

namespace expertd {

// Health is the engine's, and worse while the main port cannot accept, decrypt or answer.
// Thread-safe.
class Ports {
 public:
  // Sets the address's port, if that is 0. The port with a RequestPath is the main one.
  absl::Status Open(Address& address, const RpcServer::Options& options);

  void SetEngineHealth(Health health);

  // Whether a new caller would be served.
  bool serving() const;

  // Nothing in plaintext.
  std::optional<TlsExpiry> tls_expiry() const;

  // Gives replies a few seconds to leave, and closes the main port first.
  void Close();

 private:
  void Inspect();
  Health Combined() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Report() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable Mutex mutex_;
  std::vector<std::unique_ptr<RpcServer>> side_ports_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<RpcServer> main_port_ ABSL_GUARDED_BY(mutex_);
  Health engine_ ABSL_GUARDED_BY(mutex_);
  bool full_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<TlsExpiry> tls_expiry_ ABSL_GUARDED_BY(mutex_);
  bool expired_ ABSL_GUARDED_BY(mutex_) = false;
  // Inspections, and not time, since the whole process may have been paused.
  int unanswered_ ABSL_GUARDED_BY(mutex_) = 0;
  static constexpr auto kInspectionInterval = std::chrono::milliseconds(250);
  PeriodicTask inspector_{kInspectionInterval, [this] { Inspect(); }};
};

}  // namespace expertd
