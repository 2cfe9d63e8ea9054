// Bytes that lie in several places, as those of a message do in a transport's buffers.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/container/inlined_vector.h"

namespace expertd {

// It does not own them.
class ScatteredBytes {
 public:
  void Append(std::span<const std::byte> run) {
    runs_.push_back(run);
    size_ += std::ssize(run);
  }

  std::int64_t size() const { return size_; }

  // Null unless they lie in one place.
  const std::byte* contiguous() const { return runs_.size() == 1 ? runs_.front().data() : nullptr; }

  // `out` must have room for them all.
  void CopyTo(void* out) const {
    auto* next = static_cast<std::byte*>(out);
    for (const std::span<const std::byte> run : runs_) next = std::ranges::copy(run, next).out;
  }

 private:
  absl::InlinedVector<std::span<const std::byte>, 2> runs_;
  std::int64_t size_ = 0;
};

}  // namespace expertd
