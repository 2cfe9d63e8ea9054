// Mutual TLS, from files that may be replaced while the program runs.
#pragma once

#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "expertd/tls_files.h"
#include "net/tls_material.h"

namespace expertd {

// Told when the files turn unusable, and when they are usable again. It runs on a thread of its
// own, and may do so just after the credentials have gone.
using TlsLog = std::function<void(const std::string&)>;

struct ServerSecurity {
  std::shared_ptr<grpc::ServerCredentials> credentials;
  std::function<TlsExpiry()> expiry;  // Of the files in use. Empty in plaintext.
};

// Both fail unless the files are usable now. New connections use the last usable ones, as they were
// 2 s before. Keep the credentials for as long as a server or a channel uses them.
absl::StatusOr<ServerSecurity> ServerSecurityFrom(const TlsFiles& files, TlsLog log);
absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ChannelCredentialsFrom(
    const TlsFiles& files, TlsLog log);

}  // namespace expertd
