// Calls through shared memory, between a client and a server on one host.
//
// The client connects to the server's Unix socket, and offers it regions: sealed memfds, each with
// a number. The first holds the Board. The others hold tensors.
//
//   the client                                      the server
//   fills a free slot's request
//   adds one to the slot's `requested`      ->      copies the request out, checks it and runs it
//                                                   writes the outputs, and the slot's reply
//   reads them                              <-      sets `answered` to `requested`
//
// The socket carries only Notices: offers, their answers, and wake-ups for a side that is not
// polling. Its end is the end of the session. The server trusts nothing that it reads in a region.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace expertd::local {

// Of all that is in this file. A server refuses the regions of any other, and gRPC is used.
inline constexpr std::uint32_t kVersion = 1;

inline constexpr int kSlots = 64;
inline constexpr int kTensorAlignment = 256;
inline constexpr int kCacheLine = 64;
inline constexpr std::uint64_t kBoardRegion = 0;

struct Notice {
  // None is 'P', with which HTTP/2 begins on the same socket.
  enum class Kind : std::uint8_t { kWake, kOffer, kAccept, kRefuse, kWithdraw };

  Kind kind = Kind::kWake;
  std::array<std::uint8_t, 3> padding = {};
  std::uint32_t version = kVersion;
  std::uint64_t region = 0;
};

// Where a tensor's data lies, or the room for it.
struct Place {
  std::int64_t field = 0;  // Its number in the header. 0 for a Place that is not used.
  std::uint64_t region = 0;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

// A serialized ForwardRequest or ForwardResponse, less its tensors' data.
struct Header {
  std::uint32_t size = 0;
  std::array<char, 1020> bytes;
};

struct Request {
  std::array<Place, 6> inputs;
  std::array<Place, 3> outputs;  // The first is the layer's output.
  Header header;
};

struct Response {
  std::array<std::uint64_t, 3> output_bytes = {};  // Written, at each of the request's outputs.
  Header header;
};

// One side's. The other rings it after changing a slot's word.
struct alignas(kCacheLine) Doorbell {
  // Whether the ringer must send a kWake.
  bool Ring() { return polling == 0 && woken.exchange(1) == 0; }

  // After clearing either, the owner must look at the slots again.
  std::atomic<std::uint32_t> polling;
  std::atomic<std::uint32_t> woken;
};

struct Board {
  struct Slot {
    alignas(kCacheLine) Request request;
    alignas(kCacheLine) Response response;
  };
  // Apart from the slots, so that polling reads few cache lines.
  using Words = std::array<std::atomic<std::uint32_t>, kSlots>;

  Doorbell server;
  Doorbell client;
  Words requested;
  Words cancelled;  // Set to `requested`, it cancels a request that has not started.
  Words answered;
  std::array<Slot, kSlots> slots;
};

}  // namespace expertd::local
