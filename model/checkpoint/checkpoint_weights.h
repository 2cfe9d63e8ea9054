// Matrices that have been located in a checkpoint's files, as a WeightSource.
#pragma once

#include <memory>
#include <utility>

#include "model/checkpoint/locator.h"
#include "model/weight_source.h"

namespace expertd {

class CheckpointWeights final : public WeightSource {
 public:
  CheckpointWeights(const Architecture& architecture, std::shared_ptr<const TensorStore> store,
                    StoredMatrices matrices)
      : WeightSource(architecture.spec, architecture.layers, architecture.overrides),
        store_(std::move(store)),
        matrices_(std::move(matrices)) {}

  absl::Status ReadScales(MatrixId id, MatrixShape block, std::span<float> out) const override {
    return matrices_.at(id).ReadScales(block, out);
  }

  absl::Status ReadZeroPoints(MatrixId id, MatrixShape block,
                              std::span<std::int8_t> out) const override {
    return matrices_.at(id).ReadZeroPoints(block, out);
  }

  absl::StatusOr<float> ReadTensorScale(MatrixId id) const override {
    return matrices_.at(id).ReadTensorScale();
  }

  absl::StatusOr<std::string> Sample(MatrixId id) const override {
    return matrices_.at(id).Sample();
  }

 private:
  Encoding EncodingOf(MatrixId id) const override { return matrices_.at(id).encoding(); }

  absl::Status ReadCodes(MatrixId id, std::span<std::byte> out) const override {
    return matrices_.at(id).ReadCodes(out);
  }

  std::shared_ptr<const TensorStore> store_;
  StoredMatrices matrices_;
};

}  // namespace expertd
