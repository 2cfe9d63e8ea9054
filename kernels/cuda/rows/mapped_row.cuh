// Finding a token in a RowMap.
#pragma once

#include <cstdint>

#include "kernels/cuda/rows/rows.h"

namespace expertd::gpu {

// The map's row number blockIdx.x.
struct MappedRow {
  __device__ explicit MappedRow(const RowMap& map) : token(map.parts[0].first_token + blockIdx.x) {
    int i = map.num_parts - 1;
    while (map.parts[i].first_token > token) --i;
    part = map.parts[i];
    first = std::int64_t{token - part.first_token} * map.stride;
  }

  int token;
  RowMap::Part part;
  std::int64_t first;  // The index of the row's first element in its part.
};

}  // namespace expertd::gpu
