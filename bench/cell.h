// Measures one layer shape at one batch size.
#pragma once

#include "absl/status/statusor.h"
#include "bench/stopwatch.h"
#include "kernels/backend.h"

namespace expertd {

struct Cell {
  double us = 0;               // The median lap.
  double rel_err = 0;          // The worst of the rows checked.
  double experts_touched = 0;  // The mean over the calls.
};

// Runs fresh normal inputs through the layers of `source` in turn, which `backend` has loaded,
// checks some rows against the reference, and then times it. With `skew`, inputs lean towards the
// first experts: expert e's logit falls by about skew * ln(e + 1).
absl::StatusOr<Cell> MeasureCell(Backend& backend, const WeightSource& source, int tokens,
                                 double skew, Timed timed);

}  // namespace expertd
