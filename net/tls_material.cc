#include "net/tls_material.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <ctime>
#include <fstream>
#include <memory>
#include <vector>

#include "absl/time/time.h"
#include "base/file_descriptor.h"
#include "base/status.h"

namespace expertd {
namespace {

using std::chrono::sys_seconds;

template <typename T, auto kFree>
using Owned = std::unique_ptr<T, decltype([](T* object) { kFree(object); })>;
using Bio = Owned<BIO, BIO_free>;
using Certificate = Owned<X509, X509_free>;
using Certificates = std::vector<Certificate>;

constexpr const char* kCertificate = "certificate";
constexpr const char* kKey = "key, which must be the certificate's and have no passphrase";
constexpr const char* kAuthority = "certificate authority";

absl::Status Unusable(const char* what, const std::string& path, const absl::Status& reason) {
  return About(absl::StrCat("cannot use ", path, " as the TLS ", what), reason);
}

absl::Status OpenSslError() {
  const char* reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  return Invalid(reason == nullptr ? "it is not a PEM file" : reason);
}

absl::Status ReadText(const std::string& path, std::string& text) {
  // Many times a bundle of all public authorities.
  constexpr std::size_t kMostBytes = 4 << 20;
  std::ifstream file(path, std::ios::binary);
  for (char byte = 0; text.size() < kMostBytes && file.get(byte);) text += byte;
  if (file.eof()) return absl::OkStatus();
  return Invalid(file ? "it is too large" : ErrnoText());
}

int NoPassphrase(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*data*/) { return -1; }

Bio Reading(const std::string& text) {
  return Bio(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
}

std::string TextOf(const Bio& written) {
  char* data = nullptr;
  const long size = BIO_get_mem_data(written.get(), &data);
  return {data, static_cast<std::size_t>(size)};
}

// Fails for a file that stops within a certificate, as one that is being written may.
absl::StatusOr<Certificates> ParseCertificates(const std::string& text) {
  const Bio input = Reading(text);
  Certificates all;
  while (X509* next = PEM_read_bio_X509_AUX(input.get(), nullptr, NoPassphrase, nullptr)) {
    all.emplace_back(next);
  }
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) return OpenSslError();
  ERR_clear_error();
  if (all.empty()) return Invalid("it holds no certificate in PEM");
  return all;
}

sys_seconds TimeOf(const ASN1_TIME* time) {
  std::tm fields = {};
  ASN1_TIME_to_tm(time, &fields);
  return sys_seconds(std::chrono::seconds(timegm(&fields)));
}

sys_seconds ExpiryOf(const Certificate& certificate) {
  return TimeOf(X509_get0_notAfter(certificate.get()));
}

absl::Status CheckDates(const Certificate& certificate) {
  const auto text = [](sys_seconds time) {
    return absl::FormatTime(absl::FromUnixSeconds(time.time_since_epoch().count()),
                            absl::UTCTimeZone());
  };
  const auto now = std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now());
  const sys_seconds start = TimeOf(X509_get0_notBefore(certificate.get()));
  if (now < start) return Invalid("it is not valid before ", text(start));
  if (now >= ExpiryOf(certificate)) return Invalid("it expired at ", text(ExpiryOf(certificate)));
  return absl::OkStatus();
}

// When the last of them expires. One that is valid will do, since a bundle keeps old ones.
absl::StatusOr<sys_seconds> CheckAuthorities(const Certificates& authorities) {
  const auto is_valid = [](const Certificate& authority) { return CheckDates(authority).ok(); };
  const Certificate& latest = *std::ranges::max_element(authorities, {}, ExpiryOf);
  if (std::ranges::none_of(authorities, is_valid)) return CheckDates(latest);
  return ExpiryOf(latest);
}

// When the first of them expires. Those beyond one that an authority signed are never looked at.
absl::StatusOr<sys_seconds> CheckChain(const Certificates& chain, const Certificates& authorities,
                                       TlsSide side, SSL_CTX& context) {
  const bool server = side == TlsSide::kServer;
  X509* const own = chain.front().get();
  if (X509_check_purpose(own, server ? X509_PURPOSE_SSL_SERVER : X509_PURPOSE_SSL_CLIENT, 0) != 1) {
    return Invalid("its key usage does not allow a ", server ? "server" : "client", " to use it");
  }
  if (SSL_CTX_use_certificate(&context, own) != 1) return OpenSslError();
  for (const Certificate& link : chain) {
    const bool usable = link.get() == own || SSL_CTX_add1_chain_cert(&context, link.get()) == 1;
    if (!usable) return OpenSslError();
  }
  sys_seconds expiry = sys_seconds::max();
  for (const Certificate& link : chain) {
    const absl::Status dates = CheckDates(link);
    EXPERTD_RETURN_IF_ERROR(link.get() == own ? dates : About("an intermediate one", dates));
    expiry = std::min(expiry, ExpiryOf(link));
    const auto has_signed = [&](const Certificate& authority) {
      return X509_check_issued(authority.get(), link.get()) == X509_V_OK;
    };
    if (std::ranges::any_of(authorities, has_signed)) break;
  }
  return expiry;
}

}  // namespace

absl::StatusOr<TlsTexts> ReadTlsFiles(const TlsFiles& files) {
  if (files.certificate.empty() || files.key.empty() || files.authority.empty()) {
    return Invalid("mutual TLS needs all of a certificate, its key and a certificate authority");
  }
  const auto read = [](const char* what, const std::string& path, std::string& text) {
    return Unusable(what, path, ReadText(path, text));
  };
  TlsTexts texts;
  EXPERTD_RETURN_IF_ERROR(read(kCertificate, files.certificate, texts.certificate));
  EXPERTD_RETURN_IF_ERROR(read(kKey, files.key, texts.key));
  EXPERTD_RETURN_IF_ERROR(read(kAuthority, files.authority, texts.authority));
  return texts;
}

absl::StatusOr<TlsMaterial> CheckTls(const TlsTexts& texts, const TlsFiles& files, TlsSide side) {
  ERR_clear_error();
  const auto chain = ParseCertificates(texts.certificate);
  if (!chain.ok()) return Unusable(kCertificate, files.certificate, chain.status());
  const auto authorities = ParseCertificates(texts.authority);
  const auto authority_expiry =
      authorities.ok() ? CheckAuthorities(*authorities) : authorities.status();
  if (!authority_expiry.ok())
    return Unusable(kAuthority, files.authority, authority_expiry.status());

  const Owned<SSL_CTX, SSL_CTX_free> context(SSL_CTX_new(TLS_method()));
  const auto expiry = CheckChain(*chain, *authorities, side, *context);
  if (!expiry.ok()) return Unusable(kCertificate, files.certificate, expiry.status());
  const Owned<EVP_PKEY, EVP_PKEY_free> key(
      PEM_read_bio_PrivateKey(Reading(texts.key).get(), nullptr, NoPassphrase, nullptr));
  if (!key || SSL_CTX_use_PrivateKey(context.get(), key.get()) != 1 ||
      SSL_CTX_check_private_key(context.get()) != 1) {
    return Unusable(kKey, files.key, OpenSslError());
  }

  // Written anew, so that gRPC gets just what was checked.
  const Bio identity(BIO_new(BIO_s_mem()));
  PEM_write_bio_PrivateKey(identity.get(), key.get(), nullptr, nullptr, 0, nullptr, nullptr);
  for (const Certificate& link : *chain) PEM_write_bio_X509(identity.get(), link.get());
  const Bio roots(BIO_new(BIO_s_mem()));
  for (const Certificate& root : *authorities) PEM_write_bio_X509_AUX(roots.get(), root.get());
  return TlsMaterial{TextOf(identity), TextOf(roots), {*expiry, *authority_expiry}};
}

}  // namespace expertd
