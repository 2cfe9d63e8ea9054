// Weights that a test spells out.
#pragma once

#include <functional>
#include <utility>

#include "kernels/weight_source.h"

namespace expertd {

// One layer, numbered 0, whose every element is `value(matrix, output, input)`.
class FunctionWeights final : public WeightSource {
 public:
  using Function = std::function<float(MatrixId id, int output, int input)>;

  FunctionWeights(const LayerSpec& spec, Function value)
      : WeightSource(spec, {0}), value_(std::move(value)) {}

 private:
  DType StoredType(MatrixId /*id*/) const override { return DType::kF32; }

  absl::Status ReadStored(MatrixId id, std::int64_t first,
                          std::span<std::byte> out) const override {
    const int inputs = ShapeOf(spec(), id.role).inputs;
    for (float& element :
         std::span(reinterpret_cast<float*>(out.data()), out.size() / sizeof(float))) {
      element = value_(id, static_cast<int>(first / inputs), static_cast<int>(first % inputs));
      ++first;
    }
    return absl::OkStatus();
  }

  Function value_;
};

}  // namespace expertd
