// The client's end of a session of shared memory. proto/local_protocol.h has the protocol.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "client/local/offered_regions.h"
#include "proto/codec.h"

namespace expertd {

// It has a thread, which takes the replies unless a caller is polling for them. Handlers run with
// no lock held. Thread-safe.
class LocalLink : public std::enable_shared_from_this<LocalLink> {
 public:
  struct Seat {
    int slot = 0;
    OfferedRegions::Staging staging;
  };

  // Given the response, which stays valid until the seat is released, or why there will be none.
  using OnResponse = std::function<void(absl::StatusOr<const local::Response*>)>;

  // Null if the server cannot be reached. The link is of use once the server has accepted it.
  static std::shared_ptr<LocalLink> Open(const std::string& path);

  ~LocalLink();
  LocalLink(const LocalLink&) = delete;
  LocalLink& operator=(const LocalLink&) = delete;

  // Whether it has failed or been refused.
  bool ended() const;

  // A slot and staging memory, if both are at hand.
  std::optional<Seat> Reserve(std::int64_t staging_bytes);
  // The seat is used again once the server has answered, if it was sent anything.
  void Release(const Seat& seat);

  // Where the server finds `bytes`, if they are aligned in `block` and it has that.
  std::optional<local::Place> PlaceIn(const SharedBlock& block, std::span<const std::byte> bytes);

  local::Request& RequestAt(const Seat& seat) const { return board().slots[seat.slot].request; }

  // Calls `on_response` once, unless the request is cancelled first.
  void Send(const Seat& seat, OnResponse on_response);
  void Cancel(const Seat& seat);

  // Fails every request, now and later, with `status`.
  void Abort(const absl::Status& status);

  // One thread at a time may poll. Meanwhile the server sends no wake-ups.
  void SetPolling(bool polling);
  void TakeResponses();

 private:
  struct Slot {
    std::optional<OfferedRegions::Staging> staging;  // Set unless the slot is free.
    bool reserved = false;
    OnResponse on_response;
  };

  LocalLink(std::shared_ptr<const FileDescriptor> socket, Mapping board);

  static void Listen(const std::weak_ptr<LocalLink>& weak,
                     const std::shared_ptr<const FileDescriptor>& socket);
  local::Board& board() const { return *reinterpret_cast<local::Board*>(board_.bytes().data()); }
  bool ReadNotices();
  void RingServer() const;
  bool IsAnswered(int slot) const;
  void FreeIfDone(int slot) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::shared_ptr<const FileDescriptor> socket_;  // The thread can outlive the link.
  const Mapping board_;
  // A bit for each slot whose response has not been taken. It is written under the mutex.
  std::atomic<std::uint64_t> sent_ = 0;

  mutable Mutex mutex_;
  bool accepted_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  OfferedRegions regions_ ABSL_GUARDED_BY(mutex_){*socket_};
  std::array<Slot, local::kSlots> slots_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace expertd
