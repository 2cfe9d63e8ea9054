// What the client needs of NVIDIA's driver. It is loaded at run time, so that the client builds and
// runs with no CUDA installed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "absl/status/statusor.h"

namespace expertd::cuda {

using DeviceAddress = std::uint64_t;

// Host memory that every GPU can address. It is never freed: that would wait for the whole GPU,
// which no capture survives.
struct PinnedMemory {
  std::span<std::byte> bytes;
  DeviceAddress on_device = 0;
};

struct Copy {
  DeviceAddress to = 0;
  DeviceAddress from = 0;
  std::uint64_t bytes = 0;
};

inline constexpr int kMaxCopies = 6;

// Thread-safe. Every method may be called while a stream is being captured.
class Driver {
 public:
  static absl::StatusOr<const Driver*> Get();

  absl::StatusOr<void*> CurrentContext() const;

  // Zeroed.
  absl::StatusOr<PinnedMemory> Pin(std::size_t bytes) const;

  // The graph that `stream` is being captured into, or null.
  absl::StatusOr<void*> CapturingGraph(void* stream) const;

  // Has `release(argument)` called once the graph, its copies and their launches are all gone. That
  // happens even after a failure. It must not block, or call CUDA.
  absl::Status TieToGraph(void* graph, void (*release)(void*), void* argument) const;

  // Once all that is before it is visible to the host, the stream writes `value` to a word of
  // pinned memory. It then stops until the word holds `reply`, if that is given.
  absl::Status Signal(void* stream, DeviceAddress word, std::uint32_t value,
                      std::optional<std::uint32_t> reply = std::nullopt) const;

  // Up to kMaxCopies, by one kernel.
  absl::Status Run(void* stream, std::span<const Copy> copies) const;

 private:
  struct Functions;
  class RelaxedCapture;

  static absl::StatusOr<const Driver*> Load();

  Driver(const Functions& functions, void* copy_kernel)
      : cu_(functions), copy_kernel_(copy_kernel) {}

  const Functions& cu_;
  void* const copy_kernel_;
};

}  // namespace expertd::cuda
