#include "client/servers/link.h"

#include <functional>
#include <utility>

namespace expertd {
namespace {

// It only frees the probe. The link's owner gives up on it sooner.
constexpr auto kProbeTimeout = std::chrono::seconds(30);

}  // namespace

std::shared_ptr<Stream> Link::AddRequest(bool single) {
  ++requests_;
  const MutexLock lock(mutex_);
  used_since_probe_ = true;
  if (!single) {
    if (!shared_ || shared_->ended()) shared_ = Stream::Open(channel_, /*single=*/false);
    return shared_;
  }
  if (singles_.size() == singles_.capacity()) {
    std::erase_if(singles_, std::mem_fn(&std::weak_ptr<Stream>::expired));
  }
  auto stream = Stream::Open(channel_, /*single=*/true);
  singles_.push_back(stream);
  return stream;
}

void Link::RecordReply(Clock::time_point now) {
  const MutexLock lock(mutex_);
  if (silent_since_) silent_since_ = now;
}

std::optional<Clock::duration> Link::Probe(Clock::time_point now) {
  const MutexLock lock(mutex_);
  if (!silent_since_) {
    if (!std::exchange(used_since_probe_, false) && requests_ == 0) return std::nullopt;
    silent_since_ = now;
    AskHealth();
  }
  return now - silent_since_.value_or(now);
}

void Link::AskHealth() {
  struct Exchange {
    grpc::ClientContext context;
    grpc::ByteBuffer answer;
    grpc::Status status;
  };
  const auto exchange = std::make_shared<Exchange>();
  exchange->context.set_deadline(std::chrono::system_clock::now() + kProbeTimeout);
  const grpc::Slice whole_server;
  const auto call = grpc::GenericStub(channel_).PrepareUnaryCall(
      &exchange->context, "/grpc.health.v1.Health/Check", {&whole_server, 1}, ClientLoop().queue());
  call->StartCall();
  call->Finish(&exchange->answer, &exchange->status,
               ClientLoop().Tag([this, self = shared_from_this(), exchange](bool) {
                 const MutexLock lock(mutex_);
                 silent_since_.reset();
               }));
}

void Link::Abort(const absl::Status& status) {
  MutexLock lock(mutex_);
  std::vector<std::weak_ptr<Stream>> streams = singles_;
  streams.push_back(shared_);
  lock.Unlock();
  for (const auto& entry : streams) {
    if (const auto stream = entry.lock()) stream->Abort(status);
  }
}

}  // namespace expertd
