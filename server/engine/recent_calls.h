// What is remembered of a call from one of its pieces to the next.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <utility>

namespace expertd {

// Nothing says that a caller has sent its last piece, so the calls least recently seen are
// forgotten.
template <typename Record>
class RecentCalls {
 public:
  // A new Record, if the call is not known.
  Record& operator[](std::uint64_t call_id) {
    if (newer_.size() >= kLeastRemembered) older_ = std::exchange(newer_, {});
    newer_.insert(older_.extract(call_id));
    return newer_[call_id];
  }

 private:
  static constexpr std::size_t kLeastRemembered = 4096;

  std::unordered_map<std::uint64_t, Record> newer_;
  std::unordered_map<std::uint64_t, Record> older_;
};

}  // namespace expertd
