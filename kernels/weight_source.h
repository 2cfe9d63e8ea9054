// Where a backend gets a model's weights from.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "kernels/layer_spec.h"

namespace expertd {

// A matrix [outputs, inputs] is row-major and applied as y = W x.
enum class Role : std::uint8_t {
  kRouter,  // [E, H]
  kGate,    // [I, H]
  kUp,      // [I, H]
  kDown,    // [H, I]
};

struct MatrixId {
  int layer = 0;
  Role role = Role::kRouter;
  int expert = 0;  // 0 for the router.

  auto operator<=>(const MatrixId&) const = default;
};

struct MatrixShape {
  int outputs = 0;
  int inputs = 0;

  std::int64_t elements() const { return std::int64_t{outputs} * inputs; }
};

MatrixShape ShapeOf(const LayerSpec& spec, Role role);

// Every matrix of one layer: the router, then each expert's gate, up and down.
std::vector<MatrixId> MatricesOf(const LayerSpec& spec, int layer);

// The MoE layers of one model, read a matrix at a time. Thread-safe.
class WeightSource {
 public:
  virtual ~WeightSource() = default;

  // Common to all the layers, and valid.
  const LayerSpec& spec() const { return spec_; }

  // The model's own numbers for its MoE layers, ascending.
  const std::vector<int>& layers() const { return layers_; }

  // Fills `out` with a matrix's elements from number `first` on, converted to `dtype`.
  absl::Status Read(MatrixId id, DType dtype, std::span<std::byte> out,
                    std::int64_t first = 0) const;

 protected:
  WeightSource(const LayerSpec& spec, std::vector<int> layers)
      : spec_(spec), layers_(std::move(layers)) {}

  virtual DType StoredType(MatrixId id) const = 0;
  virtual absl::Status ReadStored(MatrixId id, std::int64_t first,
                                  std::span<std::byte> out) const = 0;

 private:
  LayerSpec spec_;
  std::vector<int> layers_;
};

}  // namespace expertd
