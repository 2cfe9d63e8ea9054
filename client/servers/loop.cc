#include "client/servers/loop.h"

#include <algorithm>

#include "base/polling.h"

namespace expertd {

EventLoop& ClientLoop() {
  using Manner = EventLoop::Manner;
  static EventLoop& loop =
      *new EventLoop(*new grpc::CompletionQueue(), std::clamp(AvailableCores() / 2, 2, kStripes),
                     ShouldPoll(/*cores_compute=*/false) ? Manner::kPolling : Manner::kBlocking);
  return loop;
}

}  // namespace expertd
