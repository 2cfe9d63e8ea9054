// The Unix socket for callers on this host, and the thread that takes their requests.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <stop_token>
#include <thread>

#include "net/listener.h"
#include "server/rpc/local/local_session.h"

namespace expertd {

// A connection's first byte tells whether it is gRPC's or a session of shared memory.
class LocalPort {
 public:
  struct Options {
    RequestPath& path;
    CallerMemory& memory;
    bool polls = false;  // Whether it polls a session for a while after a request.
    Listener::Handler give_to_grpc;
  };

  // What the options refer to must outlive the port.
  static absl::StatusOr<std::unique_ptr<LocalPort>> Open(Listener::Options socket, Options options);

  // Ends every session. Drain the engine first.
  ~LocalPort();
  LocalPort(const LocalPort&) = delete;
  LocalPort& operator=(const LocalPort&) = delete;

  bool accepting() const { return listener_->accepting(); }

 private:
  explicit LocalPort(Options options);

  void Watch(int descriptor) const;
  void Run(const std::stop_token& stop);
  void HandleEvents(int timeout_ms);
  void Sort(int descriptor);
  void OnReadable(int descriptor);
  void PollSessions();

  const Options options_;
  const FileDescriptor epoll_;
  const FileDescriptor stop_;  // An event.

  Mutex mutex_;
  // By descriptor, as the others are. They have sent nothing yet.
  std::map<int, FileDescriptor> newcomers_ ABSL_GUARDED_BY(mutex_);

  // The thread's own.
  std::map<int, std::shared_ptr<LocalSession>> sessions_;
  std::map<std::shared_ptr<LocalSession>, Clock::time_point> polled_until_;

  std::jthread thread_;
  std::unique_ptr<Listener> listener_;
};

}  // namespace expertd
