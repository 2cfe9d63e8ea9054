// One request through shared memory: where its tensors lie, and its reply.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "client/local/local_link.h"
#include "proto/codec.h"

namespace expertd {

// The data of its reply lasts as long as it does.
class LocalRequest {
 public:
  // What the reply will hold.
  struct Outputs {
    std::int64_t output_bytes = 0;
    std::int64_t route_bytes = 0;  // The most that the ids, or the weights, can take.
    // Where the output will be copied to unchanged, if it will, and all of that tensor.
    std::span<std::byte> destination;
    std::span<std::byte> whole_destination;
  };

  // Null if the link has no room at hand. The inputs that are sent may have routes beside these.
  static std::unique_ptr<LocalRequest> Reserve(const std::shared_ptr<LocalLink>& link,
                                               std::span<const OutgoingTensor> inputs,
                                               const Outputs& outputs);

  ~LocalRequest() { link_->Release(seat_); }
  LocalRequest(const LocalRequest&) = delete;
  LocalRequest& operator=(const LocalRequest&) = delete;

  const std::shared_ptr<LocalLink>& link() const { return link_; }

  // Calls `on_reply` once, unless the request is cancelled first. `on_reply` must keep the request
  // alive. Inputs in a SharedBuffer are read later, and the others now.
  void Send(v1::ForwardRequest header, std::span<const OutgoingTensor> inputs, OnReply on_reply);

  void Cancel() const { link_->Cancel(seat_); }

  // After Send: the block that the server writes the output to, unless that is staged.
  const std::shared_ptr<SharedBlock>& written_block() const { return written_block_; }

  // In `on_reply`: whether the server will surely write no more.
  bool server_is_done() const { return server_is_done_; }

 private:
  using OutputRooms = std::array<std::span<std::byte>, 3>;

  LocalRequest(std::shared_ptr<LocalLink> link, const LocalLink::Seat& seat, const Outputs& outputs)
      : link_(std::move(link)), seat_(seat), outputs_(outputs) {}

  local::Place Stage(std::int64_t bytes);
  std::span<std::byte> StagedAt(const local::Place& place) const;
  local::Place PlaceInput(const OutgoingTensor& input);
  void PlaceOutputs(std::span<const OutgoingTensor> inputs, local::Request& request);
  absl::StatusOr<Reply> Read(const local::Response& response) const;

  const std::shared_ptr<LocalLink> link_;
  const LocalLink::Seat seat_;
  const Outputs outputs_;
  std::uint64_t staged_bytes_ = 0;
  OutputRooms rooms_;
  std::shared_ptr<SharedBlock> written_block_;
  bool server_is_done_ = false;
};

}  // namespace expertd
