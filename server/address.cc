#include "server/address.h"

#include <arpa/inet.h>
#include <netdb.h>

#include "absl/strings/numbers.h"
#include "base/status.h"

namespace expertd {
namespace {

bool IsLoopback(const addrinfo& info) {
  if (info.ai_family == AF_INET6) {
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6*>(info.ai_addr)->sin6_addr);
  }
  return ntohl(reinterpret_cast<const sockaddr_in*>(info.ai_addr)->sin_addr.s_addr) >> 24 == 127;
}

}  // namespace

absl::StatusOr<Address> Address::Parse(const std::string& text) {
  const std::size_t colon = text.rfind(':');
  Address address = {.host = text.substr(0, colon), .loopback = true};
  const bool bracketed = address.host.starts_with('[') && address.host.ends_with(']');
  if (colon == std::string::npos || colon == 0 || (!bracketed && text.find(':') != colon) ||
      !absl::SimpleAtoi(text.substr(colon + 1), &address.port) || address.port < 0 ||
      address.port > 65535) {
    return Invalid("expected an address like 127.0.0.1:50051 or [::1]:50051, got '", text, "'");
  }
  const std::string name = bracketed ? address.host.substr(1, colon - 2) : address.host;
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(name.c_str(), nullptr, nullptr, &found); error != 0) {
    return Invalid("cannot resolve the host of '", text, "': ", gai_strerror(error));
  }
  for (const addrinfo* info = found; info != nullptr; info = info->ai_next) {
    address.loopback = address.loopback && IsLoopback(*info);
  }
  freeaddrinfo(found);
  return address;
}

std::string Address::Text() const { return absl::StrCat(host, ":", port); }

}  // namespace expertd
