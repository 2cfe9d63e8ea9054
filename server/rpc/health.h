// The standard health service. gRPC's own keeps threads blocked on the sockets, which would cost
// every request a wake-up: see EventLoop.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "base/mutex.h"
#include "grpc/health/v1/health.grpc.pb.h"
#include "server/rpc/dispatcher.h"

namespace expertd {

struct Health {
  Health ForNewCallers() const { return {.ready = ready && !full, .alive = alive}; }

  bool ready = false;  // For the services "" and "expertd.v1.Experts".
  bool alive = true;   // For the service "liveness".
  // With no room for another connection. Check says so, but Watch does not, since clients follow it
  // to learn whether the connections that they have are of use.
  bool full = false;
};

// Thread-safe.
class HealthService final
    : public grpc::health::v1::Health::WithRawMethod_Check<
          grpc::health::v1::Health::WithRawMethod_Watch<grpc::health::v1::Health::Service>> {
 public:
  using Request = grpc::health::v1::HealthCheckRequest;
  using Response = grpc::health::v1::HealthCheckResponse;

  HealthService* methods() { return this; }

  absl::StatusOr<grpc::ByteBuffer> ReplyTo(const Request& request);

  void AcceptCalls(Dispatcher& dispatcher);

  void Set(Health health);

 private:
  class WatchCall;

  Mutex mutex_;
  Health health_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::weak_ptr<WatchCall>> watches_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd
