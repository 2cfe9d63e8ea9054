#include "net/address.h"

#include <netdb.h>
#include <sys/un.h>

#include <array>
#include <filesystem>
#include <set>
#include <string_view>

#include "absl/strings/numbers.h"
#include "base/status.h"

namespace expertd {
namespace {

constexpr std::string_view kUnixScheme = "unix:";

}  // namespace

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

absl::StatusOr<Address> Address::ParseTarget(const std::string& text) {
  absl::StatusOr<Address> address = Parse(text);
  if (address.ok() || !text.starts_with(kUnixScheme)) return address;
  return OfSocket(text.substr(kUnixScheme.size()));
}

absl::StatusOr<Address> Address::OfSocket(const std::string& path) {
  constexpr std::size_t kLongest = sizeof(sockaddr_un::sun_path) - 1;
  std::error_code error;
  std::string whole = std::filesystem::absolute(path, error);
  // As in unix:///run/expertd.
  while (whole.starts_with("//")) whole.erase(0, 1);
  if (error || whole.size() > kLongest || whole.contains('\0')) {
    return Invalid("expected the path of a socket, of at most ", kLongest,
                   " bytes from the root, got '", OneLine(path), "'");
  }
  return Address{.socket_path = whole};
}

std::string Address::Text() const {
  return IsLocal() ? std::string(kUnixScheme) + socket_path : absl::StrCat(host, ":", port);
}

std::string Address::BareHost() const {
  return host.starts_with('[') ? host.substr(1, host.size() - 2) : host;
}

absl::StatusOr<std::vector<Address>> Address::Resolve() const {
  if (IsLocal()) return std::vector{*this};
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
