// A parallel loop for loading weights.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/host_limits.h"

namespace expertd {

// Calls `work(first, count)` for runs that cover `total` items of `item_bytes` each, on all cores.
template <typename Work>
void ForEachRun(std::int64_t total, std::int64_t item_bytes, const Work& work) {
  static const int threads = AvailableCores();
  const std::int64_t run = std::max<std::int64_t>((256 << 10) / item_bytes, 1);
#pragma omp parallel for num_threads(threads) if (total > run)
  for (std::int64_t first = 0; first < total; first += run) {
    work(first, std::min(run, total - first));
  }
}

}  // namespace expertd
