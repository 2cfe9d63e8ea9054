#include "client/cuda/relay.h"

#include <algorithm>
#include <bit>
#include <thread>
#include <utility>

#include "base/polling.h"
#include "base/status.h"

namespace expertd::cuda {
namespace {

using Word = std::atomic<std::uint32_t>;

constexpr std::size_t kSmallestBufferBytes = 4096;

// Nothing tells the host that a graph has been launched, so the thread looks between naps. They
// last a small share of the time that it has been idle.
constexpr int kIdleTimePerNap = 16;
constexpr Clock::duration kShortestNap = std::chrono::microseconds(20);
constexpr Clock::duration kLongestNap = std::chrono::milliseconds(1);

// A borrower that takes this long over its copies is stuck, perhaps behind the call that waits.
constexpr auto kLongestCopy = std::chrono::seconds(5);

// All ones are NaN in every floating-point type, and as an id they mean no expert.
void Poison(const ForwardCall& call, CudaCaller::Filler filler) {
  constexpr std::byte kOnes{0xFF};
  std::ranges::fill(call.output.bytes, filler == CudaCaller::Filler::kNaN ? kOnes : std::byte{0});
  if (!call.routes_used) return;
  std::ranges::fill(call.routes_used->ids.bytes, kOnes);
  std::ranges::fill(call.routes_used->weights.bytes, kOnes);
}

void Answer(const Relay::Ticket& ticket) {
  if (!ticket.sender->Forward(ticket.call)) Poison(ticket.call, ticket.sender->filler());
  *ticket.phase = Relay::kAnswered;
}

bool IsUsingItsBuffer(const Relay::Ticket& ticket) {
  const std::uint32_t phase = *ticket.phase;
  return phase == Relay::kHasBuffer || phase == Relay::kReady || phase == Relay::kAnswered;
}

}  // namespace

absl::StatusOr<Relay*> Relay::Of(const Driver& driver, void* stream) {
  struct Relays {
    Mutex mutex;
    std::map<std::pair<void*, void*>, Relay*> by_stream ABSL_GUARDED_BY(mutex);
  };
  static Relays& relays = *new Relays();
  EXPERTD_ASSIGN_OR_RETURN(void* const context, driver.CurrentContext());
  const MutexLock lock(relays.mutex);
  Relay*& relay = relays.by_stream[{context, stream}];
  if (relay == nullptr) {
    EXPERTD_ASSIGN_OR_RETURN(const PinnedMemory phases, driver.Pin(kMaxTickets * sizeof(Word)));
    relay = new Relay(driver, phases);
    std::thread(&Relay::Run, relay).detach();
  }
  return relay;
}

Relay::Relay(const Driver& driver, PinnedMemory phases)
    : driver_(driver),
      phase_memory_(phases),
      phases_(reinterpret_cast<Word*>(phases.bytes.data())) {}

absl::StatusOr<Relay::Buffer*> Relay::TakeBuffer(std::size_t bytes, bool shared) {
  MutexLock lock(mutex_);
  if (shared) {
    const std::size_t largest =
        largest_shared_ == nullptr ? 0 : largest_shared_->memory.bytes.size();
    if (largest_shared_ != nullptr && largest >= bytes) return largest_shared_;
    // Graphs keep using the smaller ones. Doubling bounds what those take.
    bytes = std::max({bytes, 2 * largest, kSmallestBufferBytes});
  } else {
    bytes = std::max(std::bit_ceil(bytes), kSmallestBufferBytes);
    if (const auto free = free_buffers_.extract(bytes)) return free.mapped();
  }
  lock.Unlock();
  EXPERTD_ASSIGN_OR_RETURN(const PinnedMemory memory, driver_.Pin(bytes));
  lock.Lock();
  Buffer* const buffer = &buffers_.emplace_back(memory, shared);
  if (shared) largest_shared_ = buffer;
  return buffer;
}

absl::StatusOr<Relay::Ticket*> Relay::Take(std::size_t bytes, bool shared) {
  EXPERTD_ASSIGN_OR_RETURN(Buffer* const buffer, TakeBuffer(bytes, shared));
  const MutexLock lock(mutex_);
  if (free_tickets_.empty()) {
    const int number = tickets_made_;
    if (number == kMaxTickets) {
      if (!shared) free_buffers_.emplace(buffer->memory.bytes.size(), buffer);
      return absl::ResourceExhaustedError(
          absl::StrCat("a stream and the graphs captured on it hold at most ", number, " calls"));
    }
    tickets_.emplace_back(&phases_[number], phase_memory_.on_device + number * sizeof(Word));
    free_tickets_.push_back(number);
    ++tickets_made_;
  }
  Ticket& ticket = tickets_[free_tickets_.back()];
  free_tickets_.pop_back();
  ticket.buffer = buffer;
  last_activity_ = Clock::now();
  ticket_taken_.notify_one();
  return &ticket;
}

// Graphs can hold thousands of tickets, and mostly use them in the order in which they took them.
void Relay::Run() {
  constexpr int kTicketsBetweenGuesses = 64;
  const bool polls = ShouldPoll(/*cores_compute=*/false);
  const auto look_at = [&](int number) {
    const std::uint32_t phase = phases_[number].load(std::memory_order_acquire);
    if (phase == kWantsBuffer || phase == kReady || phase == kRetired) Attend(number);
  };
  while (true) {
    for (int number = 0, end = tickets_made_; number < end; ++number) {
      if (number % kTicketsBetweenGuesses == 0) look_at(likely_next_);
      look_at(number);
    }
    if (!polls || Clock::now() > last_activity_.load() + kPollingTime) Pause();
  }
}

void Relay::Pause() {
  MutexLock lock(mutex_);
  if (free_tickets_.size() == tickets_.size()) return lock.Wait(ticket_taken_);
  const Clock::time_point now = Clock::now();
  const Clock::duration nap = (now - last_activity_.load()) / kIdleTimePerNap;
  lock.WaitUntil(ticket_taken_, now + std::clamp(nap, kShortestNap, kLongestNap));
}

void Relay::Attend(int number) {
  MutexLock lock(mutex_);
  Ticket& ticket = tickets_[number];
  lock.Unlock();
  const std::uint32_t phase = *ticket.phase;
  if (phase == kWantsBuffer) {
    if (!Lend(ticket)) return;
    likely_next_ = number;
  } else if (phase == kReady) {
    Answer(ticket);
    likely_next_ = (number + 1) % kMaxTickets;
  } else {
    Retire(number, ticket);
  }
  last_activity_ = last_progress_ = Clock::now();
}

bool Relay::Lend(Ticket& ticket) {
  Ticket*& borrower = ticket.buffer->borrower;
  if (borrower != nullptr && IsUsingItsBuffer(*borrower)) {
    if (Clock::now() < last_progress_ + kLongestCopy) return false;
    const Status stuck = {StatusCode::kAborted,
                          "two graphs that were captured on one stream block each other; replay "
                          "them one after the other, or capture them on different streams"};
    borrower->sender->Fail(stuck);
    ticket.sender->Fail(stuck);
  }
  borrower = &ticket;
  *ticket.phase = kHasBuffer;
  return true;
}

void Relay::Retire(int number, Ticket& ticket) {
  ticket.sender.reset();  // It may be the last owner of a client.
  Buffer& buffer = *ticket.buffer;
  if (buffer.borrower == &ticket) buffer.borrower = nullptr;
  *ticket.phase = kIdle;
  const MutexLock lock(mutex_);
  if (!buffer.shared) free_buffers_.emplace(buffer.memory.bytes.size(), &buffer);
  free_tickets_.push_back(number);
}

}  // namespace expertd::cuda
