// A weight matrix in panels.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cpu/panels.h"

namespace expertd::cpu {

// One matrix, or a gate and an up matrix that each take half of every panel.
class PackedMatrix {
 public:
  // Allocates nothing until the first Pack.
  PackedMatrix(MatrixShape shape, bool gated, const Encoding& encoding);

  bool gated() const { return gated_; }
  int panels() const { return CeilDiv(shape_.outputs, outputs_per_panel_); }
  int outputs_per_panel() const { return outputs_per_panel_; }
  std::int64_t bytes() const { return panels() * panel_bytes_; }

  Panel panel(int index) const {
    const std::byte* codes = &data_[index * panel_bytes_];
    return {type_, codes, codes + code_bytes_};
  }

  // [PanelWidth()], zeros if there are none.
  const float* biases(int index) const {
    return reinterpret_cast<const float*>(data_.data() + (index + 1) * panel_bytes_) - PanelWidth();
  }

  // What the sums in a panel's first or second half are to be multiplied by.
  float tensor_scale(int half) const { return tensor_scales_[gated_ ? half : 0]; }

  // Takes in one factor, row-major. There is a scale and a zero point for each output and group of
  // inputs.
  void Pack(int factor, const std::byte* codes, std::span<const float> scales = {},
            std::span<const std::int8_t> zero_points = {}, std::span<const float> bias = {});

  // Reads one factor and packs it.
  absl::Status Load(const WeightSource& source, const MatrixToLoad& matrix,
                    std::vector<std::byte>& staging);

 private:
  MatrixShape shape_;
  bool gated_;
  PanelType type_;
  int outputs_per_panel_;
  std::int64_t code_bytes_;
  std::int64_t panel_bytes_;  // Codes, scales, biases.
  std::vector<std::byte> data_;
  std::array<float, 2> tensor_scales_ = {1, 1};  // By factor.
};

}  // namespace expertd::cpu
