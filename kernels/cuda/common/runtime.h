// Statuses and owners for the CUDA runtime's errors and resources.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>

#include "base/status.h"
#include "kernels/backend.h"

namespace expertd::gpu {

inline absl::Status Check(cudaError_t error, const char* doing) {
  if (error == cudaSuccess) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("CUDA failed ", doing, ": ", cudaGetErrorString(error)));
}

template <auto kDestroy>
struct Destroyer {
  template <typename Handle>
  void operator()(Handle handle) const {
    kDestroy(handle);
  }
};

template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;

using DeviceMemory = Owned<std::byte*, cudaFree>;
using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;

// cudaMalloc takes whole pages.
inline constexpr int kPageBytes = 2 << 20;

// The memory is zeroed, in `stream`'s order.
inline absl::StatusOr<DeviceMemory> AllocateDevice(std::int64_t bytes, cudaStream_t stream) {
  void* pointer = nullptr;
  EXPERTD_RETURN_IF_ERROR(Check(cudaMalloc(&pointer, bytes), "to allocate device memory"));
  DeviceMemory memory(static_cast<std::byte*>(pointer));
  EXPERTD_RETURN_IF_ERROR(Check(cudaMemsetAsync(pointer, 0, bytes, stream), "to clear memory"));
  return memory;
}

inline absl::StatusOr<HostMemory> AllocatePinned(std::int64_t bytes) {
  void* pointer = nullptr;
  EXPERTD_RETURN_IF_ERROR(
      Check(cudaHostAlloc(&pointer, bytes, cudaHostAllocMapped), "to pin host memory"));
  return HostMemory(static_cast<std::byte*>(pointer), [](void* p) { cudaFreeHost(p); });
}

inline absl::StatusOr<Stream> CreateStream() {
  cudaStream_t stream = nullptr;
  EXPERTD_RETURN_IF_ERROR(
      Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "to create a stream"));
  return Stream(stream);
}

inline absl::StatusOr<Event> CreateEvent(unsigned flags = cudaEventDefault) {
  cudaEvent_t event = nullptr;
  EXPERTD_RETURN_IF_ERROR(Check(cudaEventCreateWithFlags(&event, flags), "to create an event"));
  return Event(event);
}

}  // namespace expertd::gpu
