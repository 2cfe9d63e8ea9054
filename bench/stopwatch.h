// Times batches on a device.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace expertd {

enum class Timed : std::uint8_t { kLayer, kTopK, kFinalize };

class Stopwatch {
 public:
  virtual ~Stopwatch() = default;

  // Adds a batch of one segment in the compute type, which has just run. Its buffers are then
  // reused.
  virtual absl::Status Add(const Batch& batch) = 0;

  // Runs all the batches in turn, and gives the mean time of one in microseconds.
  virtual absl::StatusOr<double> Lap() = 0;
};

// Times Start and Wait by the host's clock.
std::unique_ptr<Stopwatch> CreateHostStopwatch(Backend& backend);

// Times the kernels alone, from device memory to device memory, as a CUDA graph after emptying L2.
// Null unless `backend` is the CUDA one.
std::unique_ptr<Stopwatch> CreateCudaStopwatch(Backend& backend, Timed timed);

}  // namespace expertd
