// Where a backend gets a model's weights from.
#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "model/formats.h"
#include "model/layer_overrides.h"
#include "model/layer_tensors.h"

namespace expertd {

// Those that a layer has. Gains include their centre, and the router includes its gain. It is all
// zeros if the caller routes.
using Parameters = std::map<Role, std::vector<float>>;

// The MoE layers of one model, read a matrix at a time. Thread-safe.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  // Valid, and common to all the layers but for their overrides.
  const LayerSpec& spec() const { return spec_; }
  const LayerOverrides& overrides() const { return overrides_; }
  LayerSpec OwnSpec(int layer) const { return SpecOfLayer(spec_, overrides_, layer); }

  // The model's own numbers for its MoE layers, ascending.
  const std::vector<int>& layers() const { return layers_; }

  // The routed experts share one format, and so do the shared expert's matrices. It is plain, and
  // quantised ones are widened, only if no other format holds them all.
  PerGemm<Format> FormatsOf(int layer) const;

  // Fills `out` with a matrix's values, rounded to F32, BF16 or F16.
  absl::Status Read(MatrixId id, DType dtype, std::span<std::byte> out) const;
  absl::StatusOr<std::vector<float>> ReadValues(MatrixId id) const;

  // How a matrix is stored, and its codes in that encoding.
  virtual Encoding EncodingOf(MatrixId id) const = 0;
  virtual absl::Status ReadCodes(MatrixId id, std::span<std::byte> out) const = 0;

  // Fills `out` with a quantised matrix's scale for each `block`, which must lie within a stored
  // one.
  virtual absl::Status ReadScales(MatrixId id, MatrixShape block, std::span<float> out) const = 0;

  // Likewise its zero points, which are 0 unless its encoding has them.
  virtual absl::Status ReadZeroPoints(MatrixId id, MatrixShape block,
                                      std::span<std::int8_t> out) const;

  // 1, unless its encoding has one.
  virtual absl::StatusOr<float> ReadTensorScale(MatrixId /*id*/) const { return 1; }

  // The codes of a matrix that is held as `type`. A quantised type must be the stored one.
  absl::Status ReadAs(MatrixId id, CodeType type, std::span<std::byte> out) const;

  absl::StatusOr<Parameters> ReadParameters(int layer) const;

  // A few bytes that another checkpoint's tensor is unlikely to share.
  virtual absl::StatusOr<std::string> Sample(MatrixId id) const = 0;

 protected:
  WeightSource(const LayerSpec& spec, std::vector<int> layers, LayerOverrides overrides = {})
      : spec_(spec), layers_(std::move(layers)), overrides_(std::move(overrides)) {}

 private:
  Format CommonFormat(int layer, std::initializer_list<Gemm> gemms) const;

  LayerSpec spec_;
  std::vector<int> layers_;
  LayerOverrides overrides_;
};

}  // namespace expertd
