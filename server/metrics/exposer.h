// Serves /metrics over HTTP. prometheus-cpp's exposer, like the library under it, has a thread for
// each connection, so that a few silent ones shut out every scrape.
#pragma once

#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "base/file_descriptor.h"
#include "base/mutex.h"
#include "net/listener.h"
#include "server/metrics/metrics.h"

namespace expertd {

// One thread serves all connections, and one request on each.
class Exposer {
 public:
  // `metrics` must outlive the exposer.
  static absl::StatusOr<std::unique_ptr<Exposer>> Start(const Address& address, Metrics& metrics);
  ~Exposer();
  Exposer(const Exposer&) = delete;
  Exposer& operator=(const Exposer&) = delete;

  int port() const { return listener_->port(); }

 private:
  explicit Exposer(Metrics& metrics) : metrics_(metrics) {}

  void Serve();

  Metrics& metrics_;
  FileDescriptor news_;  // An event, set with either of the next two.
  Mutex mutex_;
  std::vector<FileDescriptor> arrived_ ABSL_GUARDED_BY(mutex_);
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread thread_;
  std::unique_ptr<Listener> listener_;
};

}  // namespace expertd
