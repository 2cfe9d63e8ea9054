#include "expertd/client.h"

#include <utility>

#include "base/mutex.h"
#include "base/status.h"
#include "client/call.h"
#include "client/public_status.h"

namespace expertd {

// Puts off connecting, and the errors of bad options, until the first call.
class Client::Connection {
 public:
  explicit Connection(ClientOptions options) : options_(std::move(options)) {}

  absl::StatusOr<std::shared_ptr<Directory>> GetDirectory() {
    const MutexLock lock(mutex_);
    if (!directory_) {
      EXPERTD_ASSIGN_OR_RETURN(auto pinned, PinnedWeights::From(options_));
      EXPERTD_ASSIGN_OR_RETURN(auto roster, Roster::Open(options_));
      directory_ = std::make_shared<Directory>(options_, std::move(pinned), std::move(roster));
    }
    return directory_;
  }

  absl::StatusOr<std::shared_ptr<Call>> Start(const ForwardCall& call) {
    EXPERTD_ASSIGN_OR_RETURN(Pieces pieces, Pieces::Of(call, options_.stripes));
    EXPERTD_ASSIGN_OR_RETURN(auto directory, GetDirectory());
    return Call::Start(std::move(directory), std::move(pieces));
  }

 private:
  const ClientOptions options_;
  Mutex mutex_;
  std::shared_ptr<Directory> directory_ ABSL_GUARDED_BY(mutex_);
};

std::string Status::ToString() const { return ToAbsl(*this).ToString(); }

PendingCall::~PendingCall() {
  Cancel();
  if (call_) call_->Wait(nullptr).IgnoreError();
}

PendingCall& PendingCall::operator=(PendingCall other) noexcept {
  std::swap(call_, other.call_);
  std::swap(refusal_, other.refusal_);
  return *this;
}

bool PendingCall::Done() const {
  if (call_) call_->CheckDeadline();
  return !call_ || call_->done();
}

void PendingCall::Cancel() const {
  if (!Done()) call_->End(absl::CancelledError("the caller cancelled the call"));
}

Status PendingCall::Wait(ForwardStats* stats) const {
  if (stats != nullptr) *stats = {};
  if (!call_) return refusal_;
  if (!call_->done()) {
    EventLoop::Guest guest(ClientLoop());
    call_->Poll(guest);
  }
  return ToPublic(call_->Wait(stats));
}

Client::Client(ClientOptions options)
    : connection_(std::make_unique<Connection>(std::move(options))) {}
Client::~Client() = default;
Client::Client(Client&&) noexcept = default;
Client& Client::operator=(Client&&) noexcept = default;

Status Client::Describe(ModelInfo& info) const {
  const auto directory = connection_->GetDirectory();
  return ToPublic(directory.ok() ? (*directory)->Describe(info) : directory.status());
}

PendingCall Client::Submit(const ForwardCall& call) const {
  PendingCall pending;
  auto started = connection_->Start(call);
  pending.refusal_ = ToPublic(started.status());
  if (started.ok()) pending.call_ = *std::move(started);
  return pending;
}

Status Client::Forward(const ForwardCall& call, ForwardStats* stats) const {
  if (stats != nullptr) *stats = {};
  absl::StatusOr<std::shared_ptr<Call>> started;
  {
    EventLoop::Guest guest(ClientLoop());  // From before the call, so that it wakes no thread.
    started = connection_->Start(call);
    if (!started.ok()) return ToPublic(started.status());
    (*started)->Poll(guest);
  }
  return ToPublic((*started)->Wait(stats));
}

}  // namespace expertd
