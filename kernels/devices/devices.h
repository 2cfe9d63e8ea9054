// Choosing a backend by name.
#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace expertd {

struct OpenedDevice {
  std::unique_ptr<Backend> backend;
  std::string why_no_gpu;  // Set if "auto" had to take the CPU.
};

// `name` is "cuda", "cpu", or "auto" for a supported GPU if there is one, and otherwise the CPU.
// A GPU that is present but unusable is an error, since the CPU is far slower and gives other bits.
absl::StatusOr<OpenedDevice> OpenDevice(const std::string& name, int cpu_threads = 0);

}  // namespace expertd
