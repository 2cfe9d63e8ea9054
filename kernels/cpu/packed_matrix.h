// A weight matrix in panels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "kernels/cpu/panels.h"
#include "kernels/weight_source.h"

namespace expertd::cpu {

// The router, an expert's down matrix, or its gate and up matrices side by side.
class PackedMatrix {
 public:
  // The role kGate or kUp stands for both. Allocates nothing until the first Pack.
  PackedMatrix(const LayerSpec& spec, Role role);

  DType dtype() const { return dtype_; }
  bool gated() const { return gated_; }
  int panels() const { return CeilDiv(shape_.outputs, outputs_per_panel_); }
  int outputs_per_panel() const { return outputs_per_panel_; }
  int padded_outputs() const { return panels() * outputs_per_panel_; }
  std::int64_t bytes() const { return panels() * panel_bytes_; }

  Panel panel(int index) const {
    return {.dtype = dtype_, .weights = &data_[index * panel_bytes_], .inputs = shape_.inputs};
  }

  // Takes in one row-major matrix of dtype().
  void Pack(Role role, const void* matrix, int threads);

 private:
  template <typename Element>
  void PackElements(const Element* matrix, int first_lane, int threads);

  MatrixShape shape_;
  DType dtype_;
  bool gated_;
  int outputs_per_panel_;
  std::int64_t panel_bytes_;
  std::unique_ptr<std::byte[]> data_;
};

}  // namespace expertd::cpu
