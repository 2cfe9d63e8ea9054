// An address to listen on or to call.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace expertd {

struct Address {
  // From HOST:PORT, with an IPv6 host in brackets. Port 0 asks for any free one.
  static absl::StatusOr<Address> Parse(const std::string& text);

  // The same, or unix:PATH.
  static absl::StatusOr<Address> ParseTarget(const std::string& text);

  // A Unix socket. A relative path is taken from the working directory of this moment.
  static absl::StatusOr<Address> OfSocket(const std::string& path);

  std::string Text() const;
  std::string BareHost() const;  // Without brackets.

  // Every numeric address behind the host, sorted. It may block on DNS.
  absl::StatusOr<std::vector<Address>> Resolve() const;

  bool IsLocal() const { return !socket_path.empty(); }

  // Of a numeric address.
  bool IsIpv6() const { return host.starts_with('['); }
  bool IsLoopback() const { return host == "[::1]" || host.starts_with("127."); }
  bool IsWildcard() const { return host == "[::]" || host == "0.0.0.0"; }

  auto operator<=>(const Address&) const = default;

  std::string host;
  int port = 0;
  std::string socket_path = {};  // In place of the other two.
};

}  // namespace expertd
