// An address to listen on or to call.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace expertd {

struct Address {
  // From HOST:PORT, with an IPv6 host in brackets. Port 0 asks for any free one.
  static absl::StatusOr<Address> Parse(const std::string& text);

  std::string Text() const;
  std::string BareHost() const;  // Without brackets.

  // Every numeric address behind the host, sorted. It may block on DNS.
  absl::StatusOr<std::vector<Address>> Resolve() const;

  // Of a numeric address.
  bool IsIpv6() const { return host.starts_with('['); }
  bool IsLoopback() const { return host == "[::1]" || host.starts_with("127."); }
  bool IsWildcard() const { return host == "[::]" || host == "0.0.0.0"; }

  auto operator<=>(const Address&) const = default;

  std::string host;
  int port = 0;
};

}  // namespace expertd
