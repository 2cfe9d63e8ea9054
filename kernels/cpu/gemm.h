// Applies packed matrices to rows of activations, on several threads.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/cpu/packed_matrix.h"

namespace expertd::cpu {

// Rows of floats with room for whole panels. Pages are touched only when a batch needs them.
class Activations {
 public:
  Activations() = default;
  // An odd number of cache lines apart, so that a task's rows do not compete for the same L1 sets.
  Activations(std::int64_t count, int width)
      : count_(width > 0 ? count : 0),
        width_(width),
        stride_(RoundUp(width, kMaxPanelWidth) + 16) {}

  void Allocate() { data_ = std::make_unique_for_overwrite<float[]>(count_ * stride_); }
  std::int64_t bytes() const { return count_ * stride_ * std::int64_t{sizeof(float)}; }
  std::span<float> operator[](int row) const { return {&data_[row * stride_], width_}; }

 private:
  std::int64_t count_ = 0;
  std::size_t width_ = 0;
  std::int64_t stride_ = 0;
  std::unique_ptr<float[]> data_;
};

// output[row] = round(activation(row_weights[row] * matrix * input[input_of_row[row]] + bias))
struct GemmJob {
  std::span<const PackedMatrix> matrices;
  std::span<const int> first_row;  // Matrix m takes the rows from first_row[m] to first_row[m + 1].
  const Activations& input;
  const Activations& output;
  DType rounding = DType::kF32;
  // Each may be absent.
  const Activation* activation = nullptr;
  std::span<const int> input_of_row;
  std::span<const float> row_weights;
};

void RunGemm(const GemmJob& job, int threads);

}  // namespace expertd::cpu
