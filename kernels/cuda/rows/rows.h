// The kernels that work on whole rows, before and after the GEMMs.
#pragma once

#include <array>
#include <cstddef>

#include "kernels/cuda/common/launch_chain.h"
#include "kernels/cuda/common/matrix.h"
#include "kernels/cuda/routing/batch_params.h"

namespace expertd::gpu {

// Consecutive tokens of a batch that lie in several buffers, each of its own type.
struct RowMap {
  struct Part {
    std::byte* data = nullptr;
    const float* scales = nullptr;  // For E4M3: [tokens, width / 128 rounded up].
    int first_token = 0;
    DType dtype = DType::kBF16;
  };
  static constexpr int kMaxParts = 32;

  // The first `count` rows of a BF16 or F32 matrix.
  static RowMap Of(const Matrix& matrix, int count) {
    RowMap map;
    map.width = matrix.width;
    map.stride = StrideOf(matrix.width);
    map.end_token = count;
    map.num_parts = 1;
    map.parts[0] = {.data = matrix.data, .dtype = matrix.dtype};
    return map;
  }

  constexpr int tokens() const { return end_token - parts[0].first_token; }

  int width = 0;
  int stride = 0;  // In elements.
  int end_token = 0;
  int num_parts = 0;
  std::array<Part, kMaxParts> parts;
};

// Gathers `inputs` into `target` [T, stride], rounded to `dtype` and padded with zeros.
void LaunchIngest(const RowMap& inputs, void* target, DType dtype, int stride, LaunchChain& chain);

// Gathers `inputs` into `target` as F16, with a RowScale for each row.
void LaunchScaleRows(const RowMap& inputs, const Matrix& target, LaunchChain& chain);

// What rows need before a GEMM takes them, in the order of the fields. Each part is optional.
struct Preparation {
  Matrix rows;  // F16 rows are only read.
  Norm norm;    // If enabled, the rows are normalised in place...
  const float* gain = nullptr;
  float* inverse_rms = nullptr;  // ...unless this [T] takes the factor instead.
  const float* gate_weights = nullptr;
  float* gates = nullptr;  // [T]: sigmoid(gate_weights . row), for the shared expert.
  Matrix quantized;        // Gets the rows in E4M3.
};

// Launches nothing if there is nothing to do.
void LaunchPrepare(const Preparation& work, int tokens, LaunchChain& chain);

// For each token: the weighted sum of its routes' rows, or just its own row, plus its gated row of
// `shared` if there is one.
struct Sum {
  Matrix rows;
  bool routed = false;
  Matrix shared;
  const float* gates = nullptr;
  bool ends_batch = false;  // Whether to clear the plan's counters too.
};

// It must follow a GEMM kernel, or itself.
void LaunchFinalize(const BatchParams& params, const Sum& sum, const RowMap& outputs,
                    LaunchChain& chain);

}  // namespace expertd::gpu
