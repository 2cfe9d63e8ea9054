// What the stored formats share in reading their scales.
#pragma once

#include "model/checkpoint/formats/stored_format.h"

namespace expertd {

// Gives `matrix` these scales, and works out from their shape what each covers.
absl::Status SetScales(const MatrixTensors& tensors, const Quantization& quantization,
                       const Slab& scales, StoredMatrix& matrix);

// For a format with one size of group, and one type of scale.
absl::Status SetScalesOf(Format format, const MatrixTensors& tensors, const Slab& scales,
                         StoredMatrix& matrix);

// Some writers store zero points even where all are zero. This refuses any others.
absl::Status CheckNoZeroPoints(const MatrixTensors& tensors);

}  // namespace expertd
