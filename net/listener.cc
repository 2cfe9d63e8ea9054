#include "net/listener.h"

#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <limits>
#include <ranges>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/host_limits.h"
#include "base/status.h"
#include "net/unix_socket.h"

namespace expertd {
namespace {

using std::chrono::milliseconds;

// A connection with data unacknowledged for this long is dead.
constexpr int kUnacknowledgedMs = 20'000;

// Only a connection that has been this silent is closed to make room. expertd's client pings more
// often on its first connection. Time spent waiting to be accepted counts, so a connection also
// gets a moment after that.
constexpr auto kLeastSilence = milliseconds(2000);
constexpr auto kLeastAge = milliseconds(100);
// Each search closes one connection in this many at most.
constexpr int kConnectionsPerClosing = 16;

constexpr int kPauseWhenFullMs = 10;
constexpr auto kTimeToGiveUp = std::chrono::seconds(3);
// With no caller waiting for this long, a shortage is over.
constexpr int kCalmMs = 1000;

void SetOption(const FileDescriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

// 0 unless it is a socket.
std::uint64_t CookieOf(int descriptor) {
  std::uint64_t cookie = 0;
  socklen_t size = sizeof cookie;
  return getsockopt(descriptor, SOL_SOCKET, SO_COOKIE, &cookie, &size) == 0 ? cookie : 0;
}

Clock::duration SilenceOf(int descriptor) {
  tcp_info info = {};
  socklen_t size = sizeof info;
  getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &info, &size);
  return milliseconds(info.tcpi_last_data_recv);
}

// For a numeric address. It sets the port if that is 0. On failure, errno says why.
FileDescriptor ListenOn(Address& address) {
  const addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(address.BareHost().c_str(), std::to_string(address.port).c_str(), &hints,
                  &found) != 0) {
    errno = EADDRNOTAVAIL;
    return {};
  }
  const absl::Cleanup release = [&] { freeaddrinfo(found); };
  FileDescriptor listening(socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!listening) return {};
  if (address.IsIpv6()) SetOption(listening, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  SetOption(listening, SOL_SOCKET, SO_REUSEADDR, 1);
  // Connections inherit these two.
  SetOption(listening, IPPROTO_TCP, TCP_NODELAY, 1);
  SetOption(listening, IPPROTO_TCP, TCP_USER_TIMEOUT, kUnacknowledgedMs);
  sockaddr_in6 bound = {};  // Both families have the port in the same place.
  socklen_t size = sizeof bound;
  if (bind(listening.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      listen(listening.get(), std::numeric_limits<int>::max()) != 0 ||
      getsockname(listening.get(), reinterpret_cast<sockaddr*>(&bound), &size) != 0) {
    return {};
  }
  address.port = ntohs(bound.sin6_port);
  return listening;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Listener>> Listener::Open(Options options) {
  std::unique_ptr<Listener> listener(new Listener(std::move(options)));
  EXPERTD_RETURN_IF_ERROR(listener->Bind());
  return listener;
}

absl::Status Listener::Bind() {
  const auto failure = [name = options_.address.Text()](const std::string& reason) {
    return absl::UnavailableError(absl::StrCat("cannot listen on ", name, ": ", reason));
  };
  std::vector<Address> addresses;
  if (options_.address.IsLocal()) {
    auto socket = ListenOnPath(options_.address.socket_path);
    if (!socket.ok()) return failure(std::string(socket.status().message()));
    sockets_.push_back(*std::move(socket));
  } else {
    EXPERTD_ASSIGN_OR_RETURN(addresses, options_.address.Resolve());
  }
  const bool wildcard = std::ranges::any_of(addresses, &Address::IsWildcard);
  if (wildcard) addresses = {{"[::]"}, {"0.0.0.0"}};  // The second, for a host without IPv6.
  for (Address& address : addresses) {
    address.port = options_.address.port;
    if (FileDescriptor socket = ListenOn(address)) {
      sockets_.push_back(std::move(socket));
      options_.address.port = address.port;
      if (wildcard) break;
    } else if (errno != EADDRNOTAVAIL && errno != EAFNOSUPPORT) {
      return failure(errno == EADDRINUSE ? "the port is in use" : ErrnoText());
    }
  }
  if (sockets_.empty()) return failure("the address is not this machine's");
  stop_ = FileDescriptor(eventfd(0, EFD_CLOEXEC));
  if (stop_) spare_ = FileDescriptor(fcntl(stop_.get(), F_DUPFD_CLOEXEC, 0));
  return spare_ ? absl::OkStatus() : failure(ErrnoText());
}

Listener::~Listener() {
  if (options_.address.IsLocal() && !sockets_.empty()) unlink(options_.address.socket_path.c_str());
  if (!thread_.joinable()) return;
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void Listener::Start(Handler handler) {
  thread_ = std::thread(&Listener::KeepAccepting, this, std::move(handler));
}

void Listener::KeepAccepting(const Handler& handler) {
  std::vector<pollfd> events = {{.fd = stop_.get(), .events = POLLIN}};
  for (const auto& socket : sockets_) events.push_back({.fd = socket.get(), .events = POLLIN});
  const std::string name = "port " + options_.address.Text();
  bool is_short = false;
  Clock::time_point last_shortage;
  Clock::time_point blocked_since = Clock::time_point::max();
  while (true) {
    poll(events.data(), events.size(), is_short ? kCalmMs : -1);
    if (events.front().revents != 0) return;
    absl::Status shortage;
    for (std::size_t i = 0; i < sockets_.size(); ++i) {
      if (events[1 + i].revents != 0) shortage.Update(Accept(sockets_[i], handler));
    }
    const Clock::time_point now = Clock::now();
    const bool blocked = !shortage.ok() && !CloseSilent();
    blocked_since = blocked ? std::min(blocked_since, now) : Clock::time_point::max();
    accepting_ = blocked_since > now - kTimeToGiveUp;
    if (!shortage.ok()) {
      if (!std::exchange(is_short, true)) {
        options_.warn(absl::StrCat(name, " is short of descriptors: ", shortage.message(),
                                   "; new callers wait, and silent connections are closed"));
      }
      last_shortage = now;
      poll(events.data(), 1, kPauseWhenFullMs);
    } else if (is_short && now >= last_shortage + milliseconds(kCalmMs)) {
      is_short = false;
      options_.warn(name + " accepts connections again");
    }
  }
}

// Fails only for want of room.
absl::Status Listener::Accept(const FileDescriptor& socket, const Handler& handler) {
  if (std::ssize(connections_) >= options_.most_connections) ForgetClosed();
  if (std::ssize(connections_) >= options_.most_connections) {
    return absl::ResourceExhaustedError(
        absl::StrCat("it has its share of ", connections_.size(), " connections"));
  }
  FileDescriptor connection(accept4(socket.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!connection) {
    const bool no_room = errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM;
    return no_room ? absl::ResourceExhaustedError(ErrnoText()) : absl::OkStatus();
  }
  connections_[connection.get()] = {CookieOf(connection.get()), Clock::now()};
  handler(std::move(connection));
  return absl::OkStatus();
}

void Listener::ForgetClosed() {
  std::erase_if(connections_,
                [](const auto& entry) { return CookieOf(entry.first) != entry.second.cookie; });
}

// Whether it closed any. Their handler sees the end, and frees their descriptors.
bool Listener::CloseSilent() {
  ForgetClosed();
  const Clock::time_point now = Clock::now();
  std::vector<std::pair<Clock::duration, int>> silent;
  for (const auto& [descriptor, connection] : connections_) {
    const Clock::duration silence = SilenceOf(descriptor);
    if (silence < kLeastSilence || now < connection.accepted + kLeastAge) continue;
    silent.emplace_back(silence, descriptor);
  }
  std::ranges::sort(silent, std::greater());
  silent.resize(std::min(silent.size(), 1 + connections_.size() / kConnectionsPerClosing));
  for (const int descriptor : silent | std::views::values) {
    // Through a copy, since the handler may close the descriptor and another file take its number.
    dup3(descriptor, spare_.get(), O_CLOEXEC);
    if (CookieOf(spare_.get()) == connections_.at(descriptor).cookie) {
      shutdown(spare_.get(), SHUT_RDWR);
    }
    dup3(stop_.get(), spare_.get(), O_CLOEXEC);
  }
  return !silent.empty();
}

int MostConnectionsOfSidePort() {
  return static_cast<int>(std::clamp<std::int64_t>(DescriptorLimit() / 16, 1, 256));
}

int MostConnectionsOfMainPort() {
  // For the GPU's driver, gRPC and the TLS files.
  const std::int64_t for_files = std::min<std::int64_t>(DescriptorLimit() / 4, 1024);
  // Each connection takes memory too.
  constexpr std::int64_t kMost = 1 << 15;
  return static_cast<int>(std::min(
      kMost, DescriptorLimit() - for_files - std::int64_t{2} * MostConnectionsOfSidePort()));
}

}  // namespace expertd
