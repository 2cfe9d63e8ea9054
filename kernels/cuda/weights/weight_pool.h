// Device memory for weights whose sizes are known only as they are loaded.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cuda/common/runtime.h"

namespace expertd::gpu {

// Each allocation is for all that is still expected. So there are few, and the last is full.
class WeightPool {
 public:
  void Expect(std::int64_t more_bytes) { expected_bytes_ += more_bytes; }

  // The room that taking `bytes` would leave unused for good.
  std::int64_t WasteOf(std::int64_t bytes) const {
    return bytes > std::ssize(room_) ? std::ssize(room_) : 0;
  }

  // Some of the expected bytes, zeroed in `stream`'s order.
  absl::StatusOr<std::byte*> Take(std::int64_t bytes, cudaStream_t stream) {
    if (bytes > std::ssize(room_)) {
      const std::int64_t size = RoundUp(expected_bytes_, kPageBytes);
      EXPERTD_ASSIGN_OR_RETURN(memory_.emplace_back(), AllocateDevice(size, stream));
      room_ = {memory_.back().get(), static_cast<std::size_t>(size)};
    }
    std::byte* taken = room_.data();
    room_ = room_.subspan(bytes);
    expected_bytes_ -= bytes;
    return taken;
  }

 private:
  std::vector<DeviceMemory> memory_;
  std::span<std::byte> room_;
  std::int64_t expected_bytes_ = 0;
};

}  // namespace expertd::gpu
