#include "net/tls.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <array>
#include <filesystem>
#include <future>
#include <system_error>
#include <thread>
#include <utility>

#include "base/file_descriptor.h"
#include "base/mutex.h"
#include "base/status.h"

namespace expertd {
namespace {

namespace tls = grpc::experimental;

// Between two readings: ours of the files, and gRPC's of our copies.
constexpr std::chrono::seconds kReloadInterval(1);

// gRPC can take new certificates only from files, and checks none. So it is given copies in memory,
// which change only to what has been checked.
class CheckedCopies {
 public:
  // A thread keeps them up to date for as long as anyone else holds them.
  static absl::StatusOr<std::shared_ptr<CheckedCopies>> Start(const TlsFiles& files, TlsSide side,
                                                              TlsLog log) {
    std::shared_ptr<CheckedCopies> copies(new CheckedCopies(files, side, std::move(log)));
    EXPERTD_RETURN_IF_ERROR(copies->Reload());
    copies->Publish();
    // gRPC may read on for a moment after the copies have gone, when other files can have their
    // numbers. The folder of a thread that has ended leads to none.
    std::promise<std::filesystem::path> folder;
    auto named = folder.get_future();
    std::thread(KeepReloading, copies, std::move(folder)).detach();
    copies->folder_ = named.get();
    if (copies->folder_.empty()) return absl::FailedPreconditionError("TLS needs /proc mounted");
    return std::shared_ptr<CheckedCopies>(copies.get(), [copies](auto*) { copies->Stop(); });
  }

  void GiveTo(tls::TlsCredentialsOptions& options) const {
    const auto path = [&](const FileDescriptor& copy) {
      return "/proc" / folder_ / "fd" / std::to_string(copy.get());
    };
    options.set_certificate_provider(std::make_shared<tls::FileWatcherCertificateProvider>(
        path(identity_), path(identity_), path(authorities_), kReloadInterval.count()));
    options.watch_identity_key_cert_pairs();
    options.watch_root_certs();
  }

  TlsExpiry expiry() const {
    const MutexLock lock(mutex_);
    return expiry_;
  }

 private:
  CheckedCopies(TlsFiles files, TlsSide side, TlsLog log)
      : files_(std::move(files)), side_(side), log_(std::move(log)) {}

  static void KeepReloading(const std::shared_ptr<CheckedCopies>& self,
                            std::promise<std::filesystem::path> folder) {
    std::error_code no_proc;
    folder.set_value(std::filesystem::read_symlink("/proc/thread-self", no_proc));
    absl::Status last;
    while (self->Pause()) {
      self->Publish();  // By now gRPC has read the last copies.
      const absl::Status status = self->Reload();
      if (std::exchange(last, status) == status) continue;
      self->log_(status.ok() ? "the TLS files are usable again"
                             : OneLine(status.message()) + "; keeping the last usable files");
    }
  }

  // False once it is time to stop.
  bool Pause() {
    const Clock::time_point end = Clock::now() + kReloadInterval;
    MutexLock lock(mutex_);
    while (!stopped_ && Clock::now() < end) lock.WaitUntil(stopping_, end);
    return !stopped_;
  }

  // It does not wait, since the thread may be stuck on a file server or on the log.
  void Stop() {
    const MutexLock lock(mutex_);
    stopped_ = true;
    stopping_.notify_one();
  }

  void Publish() {
    const MutexLock lock(mutex_);
    expiry_ = expiry_of_copies_;
  }

  absl::Status Reload() {
    EXPERTD_ASSIGN_OR_RETURN(TlsTexts texts, ReadTlsFiles(files_));
    if (texts == copied_ && !expiry_of_copies_.HasPassed()) return absl::OkStatus();
    EXPERTD_ASSIGN_OR_RETURN(const TlsMaterial material, CheckTls(texts, files_, side_));
    if (!Replace(authorities_, material.authorities) || !Replace(identity_, material.identity)) {
      return absl::ResourceExhaustedError("cannot copy the TLS files: " + ErrnoText());
    }
    copied_ = std::move(texts);
    expiry_of_copies_ = material.expiry;
    return absl::OkStatus();
  }

  // At one stroke. gRPC reads the key and the chain in turn, and starts again if the time of
  // modification differs in whole seconds, so each version has a second of its own.
  bool Replace(FileDescriptor& copy, const std::string& text) {
    FileDescriptor next(memfd_create("expertd-tls", MFD_CLOEXEC));
    ++version_;
    const std::array<timespec, 2> times = {{{.tv_sec = version_}, {.tv_sec = version_}}};
    if (!next || !WriteAll(next.get(), text) || futimens(next.get(), times.data()) != 0) {
      return false;
    }
    if (copy) return dup3(next.get(), copy.get(), O_CLOEXEC) >= 0;
    copy = std::move(next);
    return true;
  }

  const TlsFiles files_;
  const TlsSide side_;
  const TlsLog log_;
  std::filesystem::path folder_;  // The thread's, in /proc.
  FileDescriptor identity_;
  FileDescriptor authorities_;

  // The thread's, once it runs.
  TlsTexts copied_;
  TlsExpiry expiry_of_copies_;
  time_t version_ = 0;

  mutable Mutex mutex_;
  std::condition_variable stopping_;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  TlsExpiry expiry_ ABSL_GUARDED_BY(mutex_);
};

template <typename Credentials>
std::shared_ptr<Credentials> Holding(std::shared_ptr<CheckedCopies> copies,
                                     std::shared_ptr<Credentials> credentials) {
  // The credentials go first.
  struct Both {
    std::shared_ptr<CheckedCopies> copies;
    std::shared_ptr<Credentials> credentials;
  };
  const auto both = std::make_shared<Both>(std::move(copies), std::move(credentials));
  return {both, both->credentials.get()};
}

}  // namespace

absl::StatusOr<ServerSecurity> ServerSecurityFrom(const TlsFiles& files, TlsLog log) {
  if (files.empty()) return ServerSecurity{grpc::InsecureServerCredentials()};
  // Before the options, which gRPC frees only with the credentials.
  EXPERTD_ASSIGN_OR_RETURN(const auto copies,
                           CheckedCopies::Start(files, TlsSide::kServer, std::move(log)));
  tls::TlsServerCredentialsOptions options(nullptr);
  options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  copies->GiveTo(options);
  return ServerSecurity{Holding(copies, tls::TlsServerCredentials(options)),
                        [copies] { return copies->expiry(); }};
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> ChannelCredentialsFrom(
    const TlsFiles& files, TlsLog log) {
  if (files.empty()) return grpc::InsecureChannelCredentials();
  EXPERTD_ASSIGN_OR_RETURN(const auto copies,
                           CheckedCopies::Start(files, TlsSide::kClient, std::move(log)));
  tls::TlsChannelCredentialsOptions options;
  copies->GiveTo(options);
  return Holding(copies, tls::TlsCredentials(options));
}

}  // namespace expertd
