// The memory of a tensor that the load generator sends or receives.
#pragma once

#include <cstddef>
#include <new>
#include <span>
#include <vector>

#include "expertd/shared_buffer.h"

namespace expertd {

class LoadBuffer {
 public:
  LoadBuffer() = default;
  LoadBuffer(std::size_t bytes, bool shared) : own_(shared ? 0 : bytes) {
    if (shared && !shared_.Allocate(bytes).ok()) throw std::bad_alloc();
  }

  std::span<std::byte> bytes() { return own_.empty() ? shared_.bytes() : own_; }
  std::span<const std::byte> bytes() const { return const_cast<LoadBuffer&>(*this).bytes(); }

 private:
  std::vector<std::byte> own_;
  SharedBuffer shared_;
};

}  // namespace expertd
