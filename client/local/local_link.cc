#include "client/local/local_link.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <bit>
#include <limits>
#include <thread>
#include <utility>
#include <vector>

#include "net/unix_socket.h"

namespace expertd {
namespace {

using local::Notice;

constexpr auto kTimeBetweenCleanings = std::chrono::milliseconds(1000);

static_assert(local::kSlots <= std::numeric_limits<std::uint64_t>::digits, "a bit for each slot");

std::uint64_t BitOf(int slot) { return std::uint64_t{1} << slot; }

}  // namespace

LocalLink::LocalLink(std::shared_ptr<const FileDescriptor> socket, Mapping board)
    : socket_(std::move(socket)), board_(std::move(board)) {}

LocalLink::~LocalLink() { shutdown(socket_->get(), SHUT_RDWR); }

std::shared_ptr<LocalLink> LocalLink::Open(const std::string& path) {
  const auto socket = std::make_shared<const FileDescriptor>(ConnectToPath(path));
  const auto file = CreateSharedMemory(sizeof(local::Board));
  auto board = file.ok() ? Mapping::Of(*file, sizeof(local::Board)) : file.status();
  if (!*socket || !board.ok()) return nullptr;
  std::shared_ptr<LocalLink> link(new LocalLink(socket, *std::move(board)));
  if (const MutexLock lock(link->mutex_); !link->regions_.Offer(local::kBoardRegion, *file)) {
    return nullptr;
  }
  std::thread(Listen, std::weak_ptr(link), socket).detach();
  return link;
}

void LocalLink::Listen(const std::weak_ptr<LocalLink>& weak,
                       const std::shared_ptr<const FileDescriptor>& socket) {
  Clock::time_point next_cleaning = Clock::now();
  while (true) {
    pollfd event = {.fd = socket->get(), .events = POLLIN};
    poll(&event, 1, kTimeBetweenCleanings.count());
    const std::shared_ptr<LocalLink> link = weak.lock();
    if (!link) return;
    const bool open = link->ReadNotices();
    link->board().client.woken = 0;
    link->TakeResponses();  // A server that drains answers, and then hangs up.
    if (!open) return link->Abort(absl::UnavailableError("the server closed its shared memory"));
    if (Clock::now() < next_cleaning) continue;
    next_cleaning = Clock::now() + kTimeBetweenCleanings;
    const MutexLock lock(link->mutex_);
    link->regions_.WithdrawUnused();
  }
}

bool LocalLink::ReadNotices() {
  while (true) {
    Notice notice;
    FileDescriptor none;
    const Received received =
        ReceiveMessage(*socket_, std::as_writable_bytes(std::span(&notice, 1)), none);
    if (received != Received::kMessage) return received == Received::kNothingYet;
    if (notice.kind == Notice::Kind::kWake) return true;
    const MutexLock lock(mutex_);
    regions_.RecordAnswer(notice);
    if (notice.region != local::kBoardRegion) continue;
    accepted_ = notice.kind == Notice::Kind::kAccept;
    if (!accepted_) return false;
  }
}

bool LocalLink::ended() const {
  const MutexLock lock(mutex_);
  return !failure_.ok();
}

std::optional<LocalLink::Seat> LocalLink::Reserve(std::int64_t staging_bytes) {
  const MutexLock lock(mutex_);
  const auto slot = std::ranges::find_if(slots_, [](const Slot& s) { return !s.staging; });
  if (!accepted_ || !failure_.ok() || slot == slots_.end()) return std::nullopt;
  const auto staging = regions_.TakeStaging(staging_bytes);
  if (!staging) return std::nullopt;
  *slot = {.staging = staging, .reserved = true};
  return Seat{static_cast<int>(slot - slots_.begin()), *staging};
}

void LocalLink::Release(const Seat& seat) {
  const MutexLock lock(mutex_);
  slots_[seat.slot].reserved = false;
  FreeIfDone(seat.slot);
}

void LocalLink::FreeIfDone(int slot) {
  if (slots_[slot].reserved || (sent_ & BitOf(slot)) != 0) return;
  if (const auto staging = std::exchange(slots_[slot].staging, {})) regions_.Return(*staging);
}

std::optional<local::Place> LocalLink::PlaceIn(const SharedBlock& block,
                                               std::span<const std::byte> bytes) {
  const std::uint64_t offset = bytes.data() - block.bytes().data();
  const auto region = block.region();
  const MutexLock lock(mutex_);
  if (!region || offset % local::kTensorAlignment != 0 || !regions_.Share(region)) {
    return std::nullopt;
  }
  return local::Place{.region = region->number, .offset = offset, .bytes = bytes.size()};
}

void LocalLink::Send(const Seat& seat, OnResponse on_response) {
  MutexLock lock(mutex_);
  if (!failure_.ok()) {
    const absl::Status failure = failure_;
    lock.Unlock();
    return on_response(failure);
  }
  slots_[seat.slot].on_response = std::move(on_response);
  sent_ |= BitOf(seat.slot);
  // The numbers wrap around, so an old cancellation must not stay.
  board().cancelled[seat.slot] = board().requested[seat.slot].load();
  ++board().requested[seat.slot];
  lock.Unlock();
  RingServer();
}

void LocalLink::Cancel(const Seat& seat) {
  MutexLock lock(mutex_);
  const OnResponse dropped = std::exchange(slots_[seat.slot].on_response, nullptr);
  lock.Unlock();
  if (!dropped) return;
  board().cancelled[seat.slot] = board().requested[seat.slot].load();
  RingServer();
}

void LocalLink::RingServer() const {
  const Notice wake;
  if (board().server.Ring()) SendMessage(*socket_, std::as_bytes(std::span(&wake, 1)));
}

void LocalLink::Abort(const absl::Status& status) {
  std::vector<OnResponse> awaited;
  MutexLock lock(mutex_);
  failure_.Update(status);
  for (Slot& slot : slots_) {
    if (slot.on_response) awaited.push_back(std::exchange(slot.on_response, nullptr));
  }
  lock.Unlock();
  shutdown(socket_->get(), SHUT_RDWR);
  for (const OnResponse& on_response : awaited) on_response(status);
}

void LocalLink::SetPolling(bool polling) {
  board().client.polling = polling ? 1 : 0;
  if (!polling) TakeResponses();
}

bool LocalLink::IsAnswered(int slot) const {
  return (sent_ & BitOf(slot)) != 0 && board().answered[slot] == board().requested[slot];
}

void LocalLink::TakeResponses() {
  for (std::uint64_t left = sent_; left != 0; left &= left - 1) {
    const int slot = std::countr_zero(left);
    if (!IsAnswered(slot)) continue;
    MutexLock lock(mutex_);
    if (!IsAnswered(slot)) continue;  // Another thread has taken it.
    sent_ &= ~BitOf(slot);
    const OnResponse on_response = std::exchange(slots_[slot].on_response, nullptr);
    FreeIfDone(slot);
    lock.Unlock();
    if (on_response) on_response(&board().slots[slot].response);
  }
}

}  // namespace expertd
