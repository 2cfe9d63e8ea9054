// The contents of TLS files, checked. gRPC takes any, and then aborts or fails every handshake.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "expertd/tls_files.h"

namespace expertd {

enum class TlsSide : std::uint8_t { kServer, kClient };

struct TlsExpiry {
  bool HasPassed() const {
    const auto now = std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
    return now >= certificate || now >= authority;
  }

  std::chrono::sys_seconds certificate;  // The earliest in its chain.
  std::chrono::sys_seconds authority;    // The latest of the authorities.
};

// In PEM.
struct TlsTexts {
  bool operator==(const TlsTexts&) const = default;

  std::string certificate;
  std::string key;
  std::string authority;
};

struct TlsMaterial {
  std::string identity;  // In PEM: the key, and then its chain of certificates.
  std::string authorities;
  TlsExpiry expiry;
};

absl::StatusOr<TlsTexts> ReadTlsFiles(const TlsFiles& files);

// Fails unless `side` could use the texts now. `files` are named in the message.
absl::StatusOr<TlsMaterial> CheckTls(const TlsTexts& texts, const TlsFiles& files, TlsSide side);

}  // namespace expertd
