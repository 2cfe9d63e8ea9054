#include "client/stream.h"

#include <utility>

#include "net/grpc_status.h"

namespace expertd {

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
  const std::lock_guard lock(mutex_);
  return !failure_.ok();
}

void Stream::Send(std::uint64_t id, const grpc::ByteBuffer& request, std::function<void()> on_sent,
                  OnReply on_reply) {
  std::unique_lock lock(mutex_);
  if (!failure_.ok()) {
    return ClientLoop().Post([on_sent, on_reply, failure = failure_] {
      on_sent();
      on_reply(failure);
    });
  }
  awaited_.emplace(id, std::move(on_reply));
  const bool first = ++replies_due_ == 1;
  lock.unlock();
  Write(request, std::move(on_sent));
  // Starting a read sends a window update, which here costs nothing: the server is busy anyway.
  if (first) Read();
}

void Stream::Write(const grpc::ByteBuffer& message, std::function<void()> on_sent) {
  writes_.Add(
      [this, message](void* tag) {
        single_ ? call_->WriteLast(message, {}, tag) : call_->Write(message, tag);
      },
      [self = shared_from_this(), on_sent = std::move(on_sent)](bool) { on_sent(); });
}

void Stream::Cancel(std::uint64_t id) {
  if (!Take(id)) return;
  if (single_) return context_.TryCancel();
  v1::ForwardRequest cancel;
  cancel.set_id(id);
  cancel.set_cancel(true);
  Write(Encode(cancel, {}), [] {});
}

void Stream::Abort(const absl::Status& status) {
  std::unique_lock lock(mutex_);
  failure_.Update(status);
  const auto awaited = std::exchange(awaited_, {});
  lock.unlock();
  context_.TryCancel();
  for (const auto& [id, on_reply] : awaited) on_reply(status);
}

Stream::OnReply Stream::Take(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  const auto found = single_ ? awaited_.begin() : awaited_.find(id);
  if (found == awaited_.end()) return nullptr;
  return std::move(awaited_.extract(found).mapped());
}

void Stream::Read() {
  call_->Read(&message_, ClientLoop().Tag([this, self = shared_from_this()](bool ok) {
    if (ok) return OnRead();
    call_->Finish(&final_status_, ClientLoop().Tag([this, self](bool) {
      // A server that shuts down cancels what is left.
      const bool gone = final_status_.ok() || final_status_.error_code() == grpc::CANCELLED;
      Abort(gone ? absl::UnavailableError("the server closed the stream")
                 : FromGrpc(final_status_));
    }));
  }));
}

void Stream::OnRead() {
  v1::ForwardResponse header;
  absl::StatusOr<Payloads> payloads = Payloads::Decode(message_, header);
  message_.Clear();
  if (!payloads.ok()) Abort(absl::DataLossError(payloads.status().message()));
  const OnReply on_reply = Take(header.id());
  // First, so that another thread can take the next reply while this one is copied.
  if (--replies_due_ > 0 || single_) Read();
  if (!on_reply) return;
  if (header.code() == 0) return on_reply(Reply{std::move(header), *std::move(payloads)});
  on_reply(absl::Status(static_cast<absl::StatusCode>(header.code()), header.error()));
}

}  // namespace expertd
