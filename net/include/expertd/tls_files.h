// The files of mutual TLS. Part of the client's public interface: standard library only.
#pragma once

#include <string>

namespace expertd {

// Paths of PEM files: all three, or none for plaintext.
struct TlsFiles {
  std::string certificate;  // This side's, followed by any intermediate ones.
  std::string key;
  std::string authority;  // Those who may have signed the other side's certificate.

  bool empty() const { return certificate.empty() && key.empty() && authority.empty(); }
};

}  // namespace expertd
