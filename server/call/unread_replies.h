// Hangs up on callers that do not read their replies, which hold memory of the pool.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>

#include "base/mutex.h"
#include "base/periodic_task.h"
#include "server/engine/buffer_pool.h"

namespace expertd {

// It is patient, for the sake of slow links, unless the pool is short of memory. Thread-safe.
class UnreadReplies {
 public:
  // Ends a caller's stream. It may be called more than once, and after the stream has ended.
  using HangUp = std::shared_ptr<const std::function<void()>>;

  // `pool` must outlive this. `on_dropped` is called for each reply that is given up on.
  UnreadReplies(const BufferPool& pool, std::function<void()> on_dropped);

  // The same memory as `buffer`. The reply counts as unread while any copy of the result lives.
  std::shared_ptr<std::byte> Watch(std::shared_ptr<std::byte> buffer, std::int64_t reply_bytes,
                                   HangUp hang_up);

 private:
  struct Reply {
    Clock::time_point ready;
    std::int64_t bytes = 0;
    HangUp hang_up;  // Null once it has been called.
  };
  // Shared with the replies, which gRPC can keep beyond the server's end.
  struct Registry {
    Mutex mutex;
    std::list<Reply> replies ABSL_GUARDED_BY(mutex);  // Oldest first.
  };
  class Watched;

  void Sweep();

  const BufferPool& pool_;
  const std::shared_ptr<Registry> registry_ = std::make_shared<Registry>();
  const std::function<void()> on_dropped_;
  PeriodicTask sweeper_;
};

}  // namespace expertd
