#include "net/address.h"

#include <netdb.h>

#include <array>
#include <set>

#include "absl/strings/numbers.h"
#include "base/status.h"

namespace expertd {

absl::StatusOr<Address> Address::Parse(const std::string& text) {
  const std::size_t colon = text.rfind(':');
  Address address = {.host = text.substr(0, colon)};
  const bool bracketed = address.host.starts_with('[') && address.host.ends_with(']');
  if (colon == std::string::npos || colon == 0 || (!bracketed && text.find(':') != colon) ||
      !absl::SimpleAtoi(text.substr(colon + 1), &address.port) || address.port < 0 ||
      address.port > 65535) {
    return Invalid("expected an address like 127.0.0.1:50051 or [::1]:50051, got '", text, "'");
  }
  return address;
}

std::string Address::Text() const { return absl::StrCat(host, ":", port); }

std::string Address::BareHost() const {
  return host.starts_with('[') ? host.substr(1, host.size() - 2) : host;
}

absl::StatusOr<std::vector<Address>> Address::Resolve() const {
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(BareHost().c_str(), nullptr, nullptr, &found); error != 0) {
    return absl::UnavailableError(
        absl::StrCat("cannot resolve the host of '", Text(), "': ", gai_strerror(error)));
  }
  std::set<Address> addresses;
  for (const addrinfo* info = found; info != nullptr; info = info->ai_next) {
    std::array<char, NI_MAXHOST> number = {};
    getnameinfo(info->ai_addr, info->ai_addrlen, number.data(), number.size(), nullptr, 0,
                NI_NUMERICHOST);
    const bool ipv6 = info->ai_family == AF_INET6;
    addresses.insert({ipv6 ? absl::StrCat("[", number.data(), "]") : number.data(), port});
  }
  freeaddrinfo(found);
  return std::vector(addresses.begin(), addresses.end());
}

}  // namespace expertd
