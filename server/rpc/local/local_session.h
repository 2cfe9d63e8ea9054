// The server's end of one caller's shared memory. proto/local_protocol.h has the protocol.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "proto/local_protocol.h"
#include "server/rpc/local/caller_memory.h"
#include "server/rpc/request_path.h"

namespace expertd {

// For the port's thread alone, but for replies, which leave from the engine's. A request keeps the
// session alive, and the regions that it uses.
class LocalSession : public std::enable_shared_from_this<LocalSession> {
 public:
  // `path` and `memory` must outlive every call but the destructor.
  LocalSession(FileDescriptor socket, RequestPath& path, CallerMemory& memory);

  // Handles some of what the socket holds. False if the session is over.
  bool ReadNotices();

  // Starts the new requests, and notes cancellations. Whether there was any request.
  bool Scan();

  // While it is set, the caller sends no wake-ups. After clearing it, Scan again.
  void SetPolling(bool polling);

  // Cancels the requests that have not started, and hangs up.
  void End();

 private:
  using Region = std::shared_ptr<const CallerMemory::Region>;

  // What the caller cannot touch.
  struct Slot {
    std::uint32_t sequence = 0;  // Of the last request taken.
    std::atomic<bool> running = false;
    std::atomic<bool> cancelled = false;
  };

  // A request's memory.
  struct Exchange {
    struct Output {
      std::int64_t field = 0;
      std::span<std::byte> room;
    };

    int slot = 0;
    std::uint32_t sequence = 0;
    std::array<Output, std::tuple_size_v<decltype(local::Request::outputs)>> outputs = {};
    absl::InlinedVector<Region, 3> regions = {};
  };

  absl::Status Accept(const local::Notice& offer, const FileDescriptor& file);
  bool Notify(const local::Notice& notice) const;
  void Start(int slot);
  absl::StatusOr<LayerCall> Decode(const local::Request& request, Exchange& exchange) const;
  absl::StatusOr<std::span<std::byte>> Find(const local::Place& place, Exchange& exchange) const;
  void Respond(const Exchange& exchange, const AdmittedCall& call, const Outcome& outcome);

  const FileDescriptor socket_;
  RequestPath& path_;
  CallerMemory& memory_;
  const RequestPath::Caller caller_;
  const CallerMemory::Account account_ = std::make_shared<std::atomic<std::int64_t>>(0);
  Region board_region_;
  local::Board* board_ = nullptr;  // Set once.
  std::map<std::uint64_t, Region> regions_;
  bool has_refused_ = false;
  std::array<Slot, local::kSlots> slots_;
};

}  // namespace expertd
