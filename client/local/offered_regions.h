// The regions that a client has offered to one server.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>

#include "client/local/shared_block.h"
#include "proto/local_protocol.h"

namespace expertd {

// Nothing waits for the server's answer. What is not accepted yet is offered, and until then the
// request goes another way. Not thread-safe.
class OfferedRegions {
 public:
  // A region for the tensors of one request at a time.
  struct Staging {
    std::uint64_t number = 0;
    std::span<std::byte> bytes;
  };

  // `socket` must outlive this.
  explicit OfferedRegions(const FileDescriptor& socket) : socket_(socket) {}

  bool Offer(std::uint64_t number, const FileDescriptor& file);
  void RecordAnswer(const local::Notice& answer);

  // It is taken until it is returned.
  std::optional<Staging> TakeStaging(std::int64_t bytes);
  void Return(const Staging& staging);

  // Whether the server can use it now.
  bool Share(const std::shared_ptr<const SharedBlock::Region>& region);

  // Lets the server free the regions of blocks that are gone, and staging that has not been used
  // for a while.
  void WithdrawUnused();

 private:
  struct Offered {
    bool accepted = false;
    Clock::time_point last_used = Clock::now();
    // One of these two is set.
    Mapping staging = {};
    std::weak_ptr<const SharedBlock::Region> of_block = {};
  };

  bool MayOffer() const;
  void OfferStaging(std::int64_t bytes);

  const FileDescriptor& socket_;
  std::map<std::uint64_t, Offered> offered_;
  std::multimap<std::int64_t, std::uint64_t> free_staging_;  // Numbers, by size.
  int unanswered_ = 0;
  Clock::time_point next_offer_ = Clock::time_point::min();
};

}  // namespace expertd
