#include "net/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <cstring>

#include "base/status.h"

namespace expertd {
namespace {

namespace tls = grpc::experimental;

constexpr unsigned kReloadSeconds = 2;

absl::Status Unusable(const char* what, const std::string& path) {
  const unsigned long error = ERR_get_error();
  ERR_clear_error();
  const char* reason = ERR_SYSTEM_ERROR(error) ? std::strerror(ERR_GET_REASON(error))
                                               : ERR_reason_error_string(error);
  return Invalid("cannot use ", path, " as the TLS ", what, ": ",
                 reason == nullptr ? "it is not a PEM file" : reason);
}

// gRPC takes any files, and then fails every handshake without saying why.
absl::Status Check(const TlsFiles& files) {
  if (files.certificate.empty() || files.key.empty() || files.authority.empty()) {
    return Invalid("mutual TLS needs all of a certificate, its key and a certificate authority");
  }
  const std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> context(SSL_CTX_new(TLS_method()),
                                                             SSL_CTX_free);
  SSL_CTX_set_default_passwd_cb(context.get(), [](char*, int, int, void*) { return -1; });
  if (SSL_CTX_use_certificate_chain_file(context.get(), files.certificate.c_str()) != 1) {
    return Unusable("certificate", files.certificate);
  }
  if (SSL_CTX_use_PrivateKey_file(context.get(), files.key.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context.get()) != 1) {
    return Unusable("key, which must be the certificate's and have no passphrase", files.key);
  }
  if (SSL_CTX_load_verify_file(context.get(), files.authority.c_str()) != 1) {
    return Unusable("certificate authority", files.authority);
  }
  return absl::OkStatus();
}

// Check the files before making the options, which gRPC frees only with the credentials.
void Watch(const TlsFiles& files, tls::TlsCredentialsOptions& options) {
  options.set_certificate_provider(std::make_shared<tls::FileWatcherCertificateProvider>(
      files.key, files.certificate, files.authority, kReloadSeconds));
  options.watch_identity_key_cert_pairs();
  options.watch_root_certs();
}

}  // namespace

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> ServerCredentialsFrom(
    const TlsFiles& files) {
  if (files.empty()) return grpc::InsecureServerCredentials();
  EXPERTD_RETURN_IF_ERROR(Check(files));
  tls::TlsServerCredentialsOptions options(nullptr);
  options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  Watch(files, options);
  return tls::TlsServerCredentials(options);
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ChannelCredentialsFrom(
    const TlsFiles& files) {
  if (files.empty()) return grpc::InsecureChannelCredentials();
  EXPERTD_RETURN_IF_ERROR(Check(files));
  tls::TlsChannelCredentialsOptions options;
  Watch(files, options);
  return tls::TlsCredentials(options);
}

}  // namespace expertd
