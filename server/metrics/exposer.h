// Serves /metrics over HTTP. prometheus-cpp's own exposer would add metrics without our prefix.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/metrics/metrics.h"

struct mg_context;

namespace expertd {

class Exposer {
 public:
  // `address` is HOST:PORT. `metrics` must outlive the exposer.
  static absl::StatusOr<Exposer> Start(const std::string& address, Metrics& metrics);

  int port() const;

 private:
  explicit Exposer(mg_context* context);

  std::unique_ptr<mg_context, void (*)(mg_context*)> context_;
};

}  // namespace expertd
