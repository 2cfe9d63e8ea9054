// Weights that a test spells out.
#pragma once

#include <functional>
#include <utility>

#include "model/weight_source.h"

namespace expertd {

// One layer, numbered 0, whose every element is `value(matrix, output, input)`.
class FunctionWeights final : public WeightSource {
 public:
  using Values = std::function<float(MatrixId id, int output, int input)>;

  FunctionWeights(const LayerSpec& spec, Values value, LayerOverrides overrides = {})
      : WeightSource(spec, {0}, std::move(overrides)), value_(std::move(value)) {}

  absl::Status ReadScales(MatrixId /*id*/, MatrixShape /*block*/,
                          std::span<float> /*out*/) const override {
    return absl::UnimplementedError("there are no scales");
  }

  absl::StatusOr<std::string> Sample(MatrixId /*id*/) const override { return ""; }

 private:
  Encoding EncodingOf(MatrixId id) const override {
    return {CodeType::kF32, ShapeOf(spec(), id.role)};
  }

  absl::Status ReadCodes(MatrixId id, std::span<std::byte> out) const override {
    const auto [outputs, inputs] = ShapeOf(spec(), id.role);
    for (int i = 0; i < outputs * inputs; ++i) {
      reinterpret_cast<float*>(out.data())[i] = value_(id, i / inputs, i % inputs);
    }
    return absl::OkStatus();
  }

  Values value_;
};

}  // namespace expertd
