#include "client/servers/stream.h"

#include <utility>

#include "absl/strings/match.h"
#include "base/pushback.h"
#include "net/grpc_status.h"

namespace expertd {
namespace {

// A server that shuts down cancels its streams, and one that is short of memory for messages resets
// some at random. Neither is the requests' fault.
absl::Status StatusOfUnanswered(const absl::Status& end) {
  const bool reset =
      absl::IsResourceExhausted(end) && absl::StrContains(end.message(), "RST_STREAM");
  if (!end.ok() && !absl::IsCancelled(end) && !reset) return end;
  return absl::UnavailableError("the server closed the stream");
}

// How a call has ended, with the pushback in its trailers if there is one.
absl::Status FinalStatus(const grpc::Status& end, const grpc::ClientContext& context) {
  absl::Status status = StatusOfUnanswered(FromGrpc(end));
  const auto& trailers = context.GetServerTrailingMetadata();
  if (const auto found = trailers.find(kPushbackKey); found != trailers.end()) {
    status.SetPayload(kPushbackKey,
                      absl::Cord(absl::string_view(found->second.data(), found->second.size())));
  }
  return status;
}

}  // namespace

std::shared_ptr<Stream> Stream::Open(const std::shared_ptr<grpc::Channel>& channel, bool single) {
  std::shared_ptr<Stream> stream(new Stream(single));
  // The call then begins with the first write, and StartCall returns no tag.
  stream->context_.set_initial_metadata_corked(true);
  stream->call_ = grpc::GenericStub(channel).PrepareCall(
      &stream->context_,
      single ? "/expertd.v1.Experts/Forward" : "/expertd.v1.Experts/ForwardStream",
      ClientLoop().queue());
  stream->call_->StartCall(nullptr);
  return stream;
}

bool Stream::ended() const {
  const MutexLock lock(mutex_);
  return !failure_.ok();
}

void Stream::Send(std::uint64_t id, const grpc::ByteBuffer& request, std::function<void()> on_sent,
                  OnReply on_reply) {
  MutexLock lock(mutex_);
  if (!failure_.ok()) {
    return ClientLoop().Post([on_sent, on_reply, failure = failure_] {
      on_sent();
      on_reply(failure);
    });
  }
  awaited_.emplace(id, std::move(on_reply));
  ++replies_due_;
  lock.Unlock();
  Write(request, std::move(on_sent), id);
  // Starting a read sends a window update, which here costs nothing: the server is busy anyway.
  ReadIfDue();
}

void Stream::Write(const grpc::ByteBuffer& message, std::function<void()> on_sent,
                   std::uint64_t id) {
  writes_.Add(
      [this, message](void* tag) {
        if (single_) {
          call_->WriteLast(message, {}, tag);
        } else {
          call_->Write(message, tag);
        }
      },
      [self = shared_from_this(), on_sent = std::move(on_sent)](bool) { on_sent(); }, id);
}

void Stream::Cancel(std::uint64_t id) {
  if (!Take(id)) return;
  if (single_) return context_.TryCancel();
  if (writes_.Withdraw(id)) {  // So that a stalled connection holds no backlog.
    const MutexLock lock(mutex_);
    --replies_due_;
    return;
  }
  v1::ForwardRequest cancel;
  cancel.set_id(id);
  cancel.set_cancel(true);
  Write(Encode(cancel, {}), [] {});
}

void Stream::Abort(const absl::Status& status) {
  MutexLock lock(mutex_);
  failure_.Update(status);
  const auto awaited = std::exchange(awaited_, {});
  lock.Unlock();
  context_.TryCancel();
  for (const auto& [id, on_reply] : awaited) on_reply(status);
}

OnReply Stream::Take(std::uint64_t id) {
  const MutexLock lock(mutex_);
  const auto found = single_ ? awaited_.begin() : awaited_.find(id);
  if (found == awaited_.end()) return nullptr;
  return std::move(awaited_.extract(found).mapped());
}

void Stream::ReadIfDue() {
  MutexLock lock(mutex_);
  // After a single reply comes the call's status.
  if ((replies_due_ == 0 && !single_) || std::exchange(reading_, true)) return;
  lock.Unlock();
  Read();
}

void Stream::Read() {
  call_->Read(&message_, ClientLoop().Tag([this, self = shared_from_this()](bool ok) {
    if (ok) return OnRead();
    call_->Finish(&final_status_, ClientLoop().Tag([this, self](bool) {
      Abort(FinalStatus(final_status_, context_));
    }));
  }));
}

void Stream::OnRead() {
  v1::ForwardResponse header;
  absl::StatusOr<Payloads> payloads = Payloads::Decode(message_, header);
  message_.Clear();
  if (!payloads.ok()) Abort(absl::DataLossError(payloads.status().message()));
  const OnReply on_reply = Take(header.id());
  {
    const MutexLock lock(mutex_);
    --replies_due_;
    reading_ = false;
  }
  ReadIfDue();  // First, so that another thread can take the next reply while this one is copied.
  if (!on_reply) return;
  if (header.code() == 0) return on_reply(Reply{std::move(header), *std::move(payloads)});
  on_reply(StatusOf(header));
}

}  // namespace expertd
