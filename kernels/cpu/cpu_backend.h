// The backend for machines with no supported GPU.
#pragma once

#include <memory>

#include "kernels/backend.h"

namespace expertd::cpu {

// With 0 threads it takes one for each core that the process may use.
std::unique_ptr<Backend> CreateCpuBackend(int threads);

}  // namespace expertd::cpu
