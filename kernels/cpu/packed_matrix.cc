#include "kernels/cpu/packed_matrix.h"

#include <cmath>
#include <cstring>

#include "base/parallel.h"
#include "base/status.h"
#include "tensor/dtype.h"

namespace expertd::cpu {
namespace {

int GroupOf(DType dtype) { return dtype == DType::kU8 ? kMxfp4Group : kFp8Group; }
DType ScaleTypeOf(DType dtype) { return dtype == DType::kU8 ? DType::kBF16 : DType::kF32; }

template <int kSize>
void Scatter(const std::byte* row, std::int64_t count, std::byte* column, std::int64_t stride) {
  for (std::int64_t i = 0; i < count; ++i) {
    std::memcpy(column + i * stride * kSize, row + i * kSize, kSize);
  }
}

}  // namespace

PackedMatrix::PackedMatrix(MatrixShape shape, bool gated, DType dtype)
    : shape_(shape),
      gated_(gated),
      dtype_(dtype),
      outputs_per_panel_(PanelWidth() / (gated ? 2 : 1)),
      code_bytes_(RoundUp(Encoding{dtype}.BytesOf({PanelWidth(), shape.inputs}), 64)),
      panel_bytes_(code_bytes_ +
                   (groups() * SizeOf(ScaleTypeOf(dtype)) + SizeOf(DType::kF32)) * PanelWidth()) {}

int PackedMatrix::groups() const {
  return IsFloat(dtype_) ? 0 : CeilDiv(shape_.inputs, GroupOf(dtype_));
}

void PackedMatrix::PackOutput(std::byte* panel, int lane, const std::byte* codes,
                              const float* scales) const {
  const std::int64_t width = PanelWidth();
  const DType scale_type = ScaleTypeOf(dtype_);
  const auto set_scale = [&](int group, float scale) {
    Convert(DType::kF32, &scale, scale_type,
            panel + code_bytes_ + (group * width + lane) * SizeOf(scale_type), 1);
  };
  for (int group = 0; group < groups(); ++group) set_scale(group, scales[group]);

  if (dtype_ == DType::kU8) {
    const std::int64_t lanes = width / 2;
    for (int i = 0; i < shape_.inputs; ++i) {
      panel[i * lanes + lane % lanes] |=
          static_cast<std::byte>(NibbleAt(codes, i) << lane / lanes * 4);
    }
    return;
  }
  const std::int64_t size = SizeOf(dtype_);
  const auto scatter = size == 1 ? Scatter<1> : size == 2 ? Scatter<2> : Scatter<4>;
  scatter(codes, shape_.inputs, panel + lane * size, width);
  for (int i = 0; i < shape_.inputs && dtype_ == DType::kF8E4M3; ++i) {
    // The decoder would read E4M3's NaN as a number.
    if ((codes[i] | std::byte{0x80}) == std::byte{0xFF}) set_scale(i / kFp8Group, std::nanf(""));
  }
}

void PackedMatrix::Pack(int factor, const std::byte* codes, std::span<const float> scales,
                        std::span<const float> bias) {
  data_.resize(bytes());
  const std::int64_t row_bytes = Encoding{dtype_}.BytesOf({1, shape_.inputs});
  ForEachRun(panels(), panel_bytes_, [&](std::int64_t first, std::int64_t count) {
    const auto end = std::min<std::int64_t>((first + count) * outputs_per_panel_, shape_.outputs);
    for (std::int64_t output = first * outputs_per_panel_; output < end; ++output) {
      const auto p = static_cast<int>(output / outputs_per_panel_);
      const auto lane = static_cast<int>(output % outputs_per_panel_) + factor * outputs_per_panel_;
      PackOutput(&data_[p * panel_bytes_], lane, codes + output * row_bytes,
                 scales.data() + output * groups());
      if (!bias.empty()) const_cast<float*>(biases(p))[lane] = bias[output];
    }
  });
}

absl::Status PackedMatrix::Load(const WeightSource& source, const MatrixSlot& slot,
                                std::vector<std::byte>& staging) {
  staging.resize(Encoding{dtype_}.BytesOf(shape_));
  EXPERTD_RETURN_IF_ERROR(source.Read(slot.weights, dtype_, staging));
  std::vector<float> scales(std::int64_t{shape_.outputs} * groups());
  if (!scales.empty()) {
    EXPERTD_RETURN_IF_ERROR(source.ReadScales(slot.weights, {1, GroupOf(dtype_)}, scales));
  }
  EXPERTD_ASSIGN_OR_RETURN(const auto bias,
                           slot.bias ? source.ReadValues(*slot.bias) : std::vector<float>());
  Pack(slot.factor, staging.data(), scales, bias);
  return absl::OkStatus();
}

}  // namespace expertd::cpu
