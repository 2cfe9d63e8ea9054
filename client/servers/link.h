// One connection to a server, and the streams on it.
#pragma once

#include <grpcpp/grpcpp.h>

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "base/mutex.h"
#include "client/servers/stream.h"

namespace expertd {

// Thread-safe. It must be owned by a shared_ptr.
class Link : public std::enable_shared_from_this<Link> {
 public:
  explicit Link(std::shared_ptr<grpc::Channel> channel) : channel_(std::move(channel)) {}

  // The shared stream, or a new one for a single request. Call RemoveRequest once it is over.
  std::shared_ptr<Stream> AddRequest(bool single);
  void RemoveRequest() { --requests_; }
  int requests() const { return requests_; }

  void RecordReply(Clock::time_point now);

  // Asks for the server's health, if the link has been in use and no such question is out. Gives
  // how long the question has gone with nothing heard, or nothing if none is out.
  std::optional<Clock::duration> Probe(Clock::time_point now);

  // Fails every request.
  void Abort(const absl::Status& status);

 private:
  void AskHealth();

  const std::shared_ptr<grpc::Channel> channel_;
  std::atomic<int> requests_ = 0;

  Mutex mutex_;
  std::shared_ptr<Stream> shared_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::weak_ptr<Stream>> singles_ ABSL_GUARDED_BY(mutex_);
  bool used_since_probe_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<Clock::time_point> silent_since_ ABSL_GUARDED_BY(mutex_);  // While probing.
};

}  // namespace expertd
