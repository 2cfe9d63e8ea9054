#include "server/call/unread_replies.h"

#include <utility>
#include <vector>

namespace expertd {
namespace {

// How long a reply may wait to be read: some time, and its bytes at a least speed.
struct Patience {
  double seconds;
  double bytes_per_second;
};
constexpr Patience kUsualPatience = {.seconds = 30, .bytes_per_second = 32e3};
constexpr Patience kPatienceWhenShort = {.seconds = 2, .bytes_per_second = 32e6};

constexpr auto kSweepInterval = std::chrono::milliseconds(250);

}  // namespace

class UnreadReplies::Watched {
 public:
  Watched(std::shared_ptr<Registry> registry, std::shared_ptr<std::byte> buffer, Reply reply)
      : registry_(std::move(registry)), buffer_(std::move(buffer)) {
    const MutexLock lock(registry_->mutex);
    reply_ = registry_->replies.insert(registry_->replies.end(), std::move(reply));
  }

  ~Watched() {
    const MutexLock lock(registry_->mutex);
    registry_->replies.erase(reply_);
  }

  Watched(const Watched&) = delete;
  Watched& operator=(const Watched&) = delete;

 private:
  const std::shared_ptr<Registry> registry_;
  const std::shared_ptr<std::byte> buffer_;
  std::list<Reply>::iterator reply_;
};

UnreadReplies::UnreadReplies(const BufferPool& pool, std::function<void()> on_dropped)
    : pool_(pool),
      on_dropped_(std::move(on_dropped)),
      sweeper_(kSweepInterval, [this] { Sweep(); }) {}

std::shared_ptr<std::byte> UnreadReplies::Watch(std::shared_ptr<std::byte> buffer,
                                                std::int64_t reply_bytes, HangUp hang_up) {
  std::byte* const memory = buffer.get();
  Reply reply = {.ready = Clock::now(), .bytes = reply_bytes, .hang_up = std::move(hang_up)};
  return {std::make_shared<Watched>(registry_, std::move(buffer), std::move(reply)), memory};
}

void UnreadReplies::Sweep() {
  const Clock::time_point now = Clock::now();
  const Patience patience = pool_.IsShort(now) ? kPatienceWhenShort : kUsualPatience;
  std::vector<HangUp> overdue;
  {
    const MutexLock lock(registry_->mutex);
    for (Reply& reply : registry_->replies) {
      const double overtime = Seconds(now - reply.ready) - patience.seconds;
      if (overtime < 0) break;
      if (reply.hang_up &&
          overtime * patience.bytes_per_second > static_cast<double>(reply.bytes)) {
        overdue.push_back(std::move(reply.hang_up));
      }
    }
  }
  for (const HangUp& hang_up : overdue) {
    on_dropped_();
    (*hang_up)();
  }
}

}  // namespace expertd
