#include "kernels/cpu/packed_matrix.h"

#include <algorithm>

#include "base/parallel.h"
#include "base/status.h"

namespace expertd::cpu {
namespace {

static_assert(std::ranges::all_of(kFormats,
                                  [](Format format) {
                                    const int inputs = InfoOf(format).weights.block.inputs;
                                    return inputs <= kMaxScaleGroup || inputs % kMaxScaleGroup == 0;
                                  }),
              "a repeated scale must not straddle two of a format's blocks");

constexpr int kCacheLineBytes = 64;

PanelType PanelTypeOf(const Encoding& encoding, int inputs) {
  const int group = encoding.quantized() ? std::min(encoding.block.inputs, kMaxScaleGroup) : inputs;
  return {.encoding = encoding, .inputs = inputs, .group = std::max(group, 1)};
}

}  // namespace

PackedMatrix::PackedMatrix(MatrixShape shape, bool gated, const Encoding& encoding)
    : shape_(shape),
      gated_(gated),
      type_(PanelTypeOf(encoding, shape.inputs)),
      outputs_per_panel_(PanelWidth() / (gated ? 2 : 1)),
      code_bytes_(RoundUp(encoding.BytesOf({PanelWidth(), shape.inputs}), kCacheLineBytes)),
      panel_bytes_(code_bytes_ + (type_.scale_groups() * std::int64_t{ScaleBytesOf(type_)} +
                                  SizeOf(DType::kF32)) *
                                     PanelWidth()) {}

void PackedMatrix::Pack(int factor, const std::byte* codes, std::span<const float> scales,
                        std::span<const std::int8_t> zero_points, std::span<const float> bias) {
  data_.resize(bytes());
  const std::int64_t row_bytes = type_.encoding.BytesOf({1, shape_.inputs});
  ForEachRun(panels(), panel_bytes_, [&](std::int64_t first, std::int64_t count) {
    const auto end = std::min<std::int64_t>((first + count) * outputs_per_panel_, shape_.outputs);
    for (std::int64_t output = first * outputs_per_panel_; output < end; ++output) {
      const auto p = static_cast<int>(output / outputs_per_panel_);
      const auto lane = static_cast<int>(output % outputs_per_panel_) + factor * outputs_per_panel_;
      std::byte* panel = &data_[p * panel_bytes_];
      const std::int64_t group = output * type_.scale_groups();
      PackOutput(type_,
                 {codes + output * row_bytes, scales.data() + group, zero_points.data() + group},
                 lane, panel, panel + code_bytes_);
      if (!bias.empty()) const_cast<float*>(biases(p))[lane] = bias[output];
    }
  });
}

absl::Status PackedMatrix::Load(const WeightSource& source, const MatrixToLoad& matrix,
                                std::vector<std::byte>& staging) {
  staging.resize(type_.encoding.BytesOf(shape_));
  EXPERTD_RETURN_IF_ERROR(source.ReadAs(matrix.weights, type_.encoding.codes, staging));
  std::vector<float> scales(std::int64_t{shape_.outputs} * type_.scale_groups());
  std::vector<std::int8_t> zero_points(scales.size());
  if (!scales.empty()) {
    EXPERTD_RETURN_IF_ERROR(source.ReadScales(matrix.weights, {1, type_.group}, scales));
    EXPERTD_RETURN_IF_ERROR(source.ReadZeroPoints(matrix.weights, {1, type_.group}, zero_points));
    EXPERTD_ASSIGN_OR_RETURN(tensor_scales_[matrix.factor], source.ReadTensorScale(matrix.weights));
  }
  EXPERTD_ASSIGN_OR_RETURN(const auto bias,
                           matrix.bias ? source.ReadValues(*matrix.bias) : std::vector<float>());
  Pack(matrix.factor, staging.data(), scales, zero_points, bias);
  return absl::OkStatus();
}

}  // namespace expertd::cpu
