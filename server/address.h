// An address to listen on.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace expertd {

struct Address {
  // From HOST:PORT, with an IPv6 host in brackets. Port 0 asks for any free one.
  static absl::StatusOr<Address> Parse(const std::string& text);

  std::string Text() const;

  std::string host;
  int port = 0;
  bool loopback = false;  // Whether only this machine can reach it.
};

}  // namespace expertd
