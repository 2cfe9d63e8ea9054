// Many buffers in one device allocation.
#pragma once

#include <cstddef>
#include <cstdint>

#include "model/layer_spec.h"

namespace expertd::gpu {

// Hands out consecutive parts of `base`. With no base it gives null, and only counts the bytes.
class Arena {
 public:
  explicit Arena(std::byte* base = nullptr) : base_(base) {}

  // Null if `count` is zero.
  template <typename Element = std::byte>
  Element* Take(std::int64_t count) {
    std::byte* part = base_ == nullptr || count == 0 ? nullptr : base_ + bytes_;
    bytes_ += RoundUp(count * std::int64_t{sizeof(Element)}, 1024);
    return reinterpret_cast<Element*>(part);
  }

  std::int64_t bytes() const { return bytes_; }

 private:
  std::byte* base_;
  std::int64_t bytes_ = 0;
};

}  // namespace expertd::gpu
