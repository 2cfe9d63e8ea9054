// The host's side of the calls in one CUDA stream: a thread that sends each when its turn comes.
//
// A call has a ticket: a word of pinned memory, which the stream and the thread write in turn.
//
//   the stream                                   the thread
//   writes kWantsBuffer, and waits       ->      writes kHasBuffer once the buffer is free
//   copies the inputs to the buffer
//   writes kReady, and waits             ->      calls the servers, and writes kAnswered
//   copies the outputs from the buffer
//   writes kIdle in a graph, else kRetired  ->   frees a retired ticket
//
// A small call in a graph has a buffer of its own, and needs only the middle three steps. The rest
// share buffers. They must ask first, since graphs from one stream can be replayed side by side.
//
// The thread never calls CUDA, so nothing that waits for the GPU can keep it from releasing a
// stream.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "base/mutex.h"
#include "client/cuda/driver.h"
#include "client/cuda/sender.h"

namespace expertd::cuda {

// Thread-safe. Like its pinned memory, it lasts as long as the process.
class Relay {
 public:
  enum Phase : std::uint8_t { kIdle, kWantsBuffer, kHasBuffer, kReady, kAnswered, kRetired };

  struct Ticket;

  struct Buffer {
    PinnedMemory memory;
    bool shared = false;
    Ticket* borrower = nullptr;  // The last to be given it. Only the thread uses this.
  };

  struct Ticket {
    std::atomic<std::uint32_t>* phase = nullptr;
    DeviceAddress phase_on_device = 0;
    Buffer* buffer = nullptr;
    // The taker sets these two, before it lets the stream write the phase.
    ForwardCall call;  // On the buffer.
    std::shared_ptr<CudaCaller::Sender> sender;
  };

  // That of a stream of the current context.
  static absl::StatusOr<Relay*> Of(const Driver& driver, void* stream);

  // An idle ticket, with a buffer of at least `bytes`. It is in use until its phase is kRetired.
  absl::StatusOr<Ticket*> Take(std::size_t bytes, bool shared);

 private:
  // Queued, or captured in graphs that still exist.
  static constexpr int kMaxTickets = 1 << 16;

  Relay(const Driver& driver, PinnedMemory phases);

  absl::StatusOr<Buffer*> TakeBuffer(std::size_t bytes, bool shared);

  [[noreturn]] void Run();
  void Pause();
  void Attend(int number);
  bool Lend(Ticket& ticket);
  void Retire(int number, Ticket& ticket);

  const Driver& driver_;
  const PinnedMemory phase_memory_;
  std::atomic<std::uint32_t>* const phases_;
  std::atomic<int> tickets_made_ = 0;
  std::atomic<Clock::time_point> last_activity_ = Clock::now();

  // The thread's own.
  int likely_next_ = 0;
  Clock::time_point last_progress_;

  Mutex mutex_;  // Never held during a call to CUDA or to a server.
  std::condition_variable ticket_taken_;
  std::deque<Ticket> tickets_ ABSL_GUARDED_BY(mutex_);
  std::vector<int> free_tickets_ ABSL_GUARDED_BY(mutex_);
  std::deque<Buffer> buffers_ ABSL_GUARDED_BY(mutex_);
  std::multimap<std::size_t, Buffer*> free_buffers_ ABSL_GUARDED_BY(mutex_);  // By their size.
  Buffer* largest_shared_ ABSL_GUARDED_BY(mutex_) = nullptr;
};

}  // namespace expertd::cuda
