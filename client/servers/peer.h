// One server, at one numeric address or socket: whether it is ready, what it holds, and the
// connections to it.
#pragma once

#include <grpcpp/grpcpp.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "base/mutex.h"
#include "client/local/local_request.h"
#include "client/servers/description.h"
#include "client/servers/link.h"
#include "client/servers/loop.h"
#include "net/address.h"

namespace expertd {

// It follows the server's health service, and calls Describe at every change, so that a restarted
// server is never taken for the old one. Thread-safe.
class Peer : public std::enable_shared_from_this<Peer> {
 public:
  struct Options {
    std::shared_ptr<grpc::ChannelCredentials> credentials;
    std::string tls_name;  // What the certificate must be valid for, if not the address.
    bool streams = true;
    std::shared_ptr<std::atomic<std::int64_t>> changes;  // Counts changes of State.
  };

  struct State {
    absl::Status status = absl::UnavailableError("no answer yet");  // OK when it is ready.
    bool current = false;     // Whether the status is an answer to the latest question.
    bool reached = false;     // Whether it is the server's own, and not a failure to connect.
    Description description;  // Set when it is ready.
  };

  // A request's place in shared memory if there is one at hand, and otherwise on a stream. It
  // counts as load for as long as it lives.
  class Lease {
   public:
    Lease(std::shared_ptr<Peer> peer, std::optional<int> stripe,
          std::span<const OutgoingTensor> inputs, const LocalRequest::Outputs& outputs);
    ~Lease();
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;

    Peer& peer() const { return *peer_; }
    // One of these two is null.
    LocalRequest* local() const { return local_.get(); }
    Stream* stream() const { return stream_.get(); }

    void Cancel(std::uint64_t id) const;

    // Measures the link's speed. `server_seconds` are those that the request spent at the server.
    void RecordReply(double server_seconds) const;
    // The call has run out of time.
    void RecordExpiry() const;

   private:
    std::shared_ptr<Peer> peer_;
    std::unique_ptr<LocalRequest> local_;
    std::int64_t bytes_ = 0;  // On the stream.
    Clock::time_point start_ = Clock::now();
    std::shared_ptr<Link> link_;
    std::shared_ptr<Stream> stream_;
  };

  // It keeps itself alive until Close.
  static std::shared_ptr<Peer> Connect(const Address& address, Options options);
  ~Peer();

  // Stops following the server. Requests under way go on.
  void Close();

  const Address& address() const { return address_; }
  State state() const;
  int load() const { return load_; }
  // Whether a call has just run out of time on it, with no reply to any since it began.
  bool SeemsFrozen(Clock::time_point now) const { return now < frozen_until_.load(); }

  // Calls Describe again.
  void Refresh();

  // For when a request has reached a server that does not fit the description, as it can through a
  // proxy. The peer is not ready until it is described again, and makes new connections.
  void Forget();

 private:
  struct Watch;
  // Null where there is no connection yet.
  using Links = std::array<std::shared_ptr<Link>, 1 + kStripes>;

  // Assumed until a reply has been timed.
  static constexpr double kSlowestBytesPerSecond = 64e3;

  Peer(Address address, Options options);

  std::shared_ptr<grpc::Channel> NewChannel(bool watched) const;
  void StartWatch();
  void ReadWatch(const std::shared_ptr<Watch>& watch);
  void OnWatchEnded(const absl::Status& status);
  // Null unless the server is on this host.
  std::shared_ptr<LocalLink> GetLocalLink() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ScheduleProbes() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Cuts the links that have fallen silent. The watch would notice only if the first did.
  void ProbeLinks();
  void Describe() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SetState(State state) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Address address_;
  const Options options_;
  const std::shared_ptr<grpc::Channel> channel_;  // Of the watch, and of the first link.
  std::atomic<int> load_ = 0;
  std::atomic<Clock::time_point> last_reply_ = {};
  std::atomic<Clock::time_point> frozen_until_ = {};
  std::atomic<std::int64_t> bytes_in_flight_ = 0;
  std::atomic<double> bytes_per_second_ = kSlowestBytesPerSecond;  // Of the last request.

  mutable Mutex mutex_;
  State state_ ABSL_GUARDED_BY(mutex_);
  std::optional<bool> serving_ ABSL_GUARDED_BY(mutex_);  // What the open watch last said.
  // Counts calls of Describe. An answer to any but the last is out of date.
  std::int64_t question_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::weak_ptr<Watch> watch_ ABSL_GUARDED_BY(mutex_);
  // The first is kept free of pieces, so that small calls do not queue behind them.
  Links links_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<LocalLink> local_link_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point next_local_link_ ABSL_GUARDED_BY(mutex_) = Clock::time_point::min();
  bool probes_are_scheduled_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace expertd
