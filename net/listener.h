// A listening port or Unix socket that no number of connections can close for good.
//
// gRPC's own stops accepting for ever once descriptors have run out.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "base/clock.h"
#include "base/file_descriptor.h"
#include "net/address.h"

namespace expertd {

// It keeps to a number of connections, so that other ports and files have descriptors left. When it
// is full and a caller waits, it closes the connections that have been silent longest.
class Listener {
 public:
  struct Options {
    Address address;  // A wildcard of either family takes both.
    int most_connections = 0;
    std::function<void(const std::string&)> warn;
  };

  // Takes a connection, which is non-blocking. It runs on the listener's thread.
  using Handler = std::function<void(FileDescriptor connection)>;

  static absl::StatusOr<std::unique_ptr<Listener>> Open(Options options);
  ~Listener();
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;

  // Call it once. Until then, callers wait.
  void Start(Handler handler);

  int port() const { return options_.address.port; }

  // False while a caller has waited for seconds, and no room can be made for it.
  bool accepting() const { return accepting_; }

 private:
  struct Connection {
    std::uint64_t cookie;  // The kernel's name for it. Its descriptor's number is used again.
    Clock::time_point accepted;
  };

  explicit Listener(Options options) : options_(std::move(options)) {}

  absl::Status Bind();
  void KeepAccepting(const Handler& handler);
  absl::Status Accept(const FileDescriptor& socket, const Handler& handler);
  void ForgetClosed();
  bool CloseSilent();

  Options options_;
  std::vector<FileDescriptor> sockets_;
  FileDescriptor stop_;                    // An event.
  FileDescriptor spare_;                   // A number to borrow, when no other is left.
  std::map<int, Connection> connections_;  // By descriptor. Their handler may have closed some.
  std::atomic<bool> accepting_ = true;
  std::thread thread_;
};

// The process's descriptors, shared out. Health and metrics are side ports.
int MostConnectionsOfMainPort();
int MostConnectionsOfSidePort();

}  // namespace expertd
