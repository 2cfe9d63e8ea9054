#include "model/weight_source.h"

#include <algorithm>
#include <iterator>
#include <memory>
#include <ranges>

#include "base/parallel.h"
#include "base/status.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

// The values of one row, from its codes and its blocks' scales and zero points.
void Dequantize(const Encoding& encoding, const std::byte* codes, const float* scales,
                const std::int8_t* zero_points, std::span<float> row) {
  switch (encoding.codes) {
    case CodeType::kE2M1:
      for (int i = 0; i < std::ssize(row); ++i) row[i] = kE2m1Values[NibbleAt(codes, i)];
      break;
    case CodeType::kI4:
      for (int i = 0; i < std::ssize(row); ++i)
        row[i] = static_cast<float>(NibbleAt(codes, i)) - kI4Offset;
      break;
    case CodeType::kI8:
      for (int i = 0; i < std::ssize(row); ++i) row[i] = std::to_integer<std::int8_t>(codes[i]);
      break;
    case CodeType::kF32:
    case CodeType::kBF16:
    case CodeType::kF16:
    case CodeType::kE4M3:
      Convert(InfoOf(encoding.codes).storage, codes, DType::kF32, row.data(), std::ssize(row));
      break;
  }
  for (int first = 0; first < std::ssize(row); first += encoding.block.inputs) {
    const float scale = *scales++;
    const float zero_point = *zero_points++;
    for (float& value : row.subspan(first) | std::views::take(encoding.block.inputs)) {
      value = (value - zero_point) * scale;
    }
  }
}

}  // namespace

Format WeightSource::CommonFormat(int layer, std::initializer_list<Gemm> gemms) const {
  std::vector<Format> formats;
  std::ranges::copy_if(kFormats, std::back_inserter(formats), IsQuantized);
  for (const Gemm gemm : gemms) {
    const auto [shape, factors] = SpecOf(spec_, gemm);
    if (factors.empty()) return PlainFormatOf(spec_);
    for (int expert = 0; expert < (IsRouted(gemm) ? spec_.num_experts : 1); ++expert) {
      for (const Factor& factor : factors) {
        const Encoding stored = EncodingOf({layer, factor.weights, expert});
        std::erase_if(formats, [&](Format format) { return !Holds(format, stored, shape); });
      }
    }
  }
  return formats.empty() ? PlainFormatOf(spec_) : formats.front();
}

PerGemm<Format> WeightSource::FormatsOf(int layer) const {
  const Format routed = CommonFormat(layer, {Gemm::kUp, Gemm::kDown});
  const Format shared = CommonFormat(layer, {Gemm::kSharedUp, Gemm::kSharedDown});
  return {{routed, routed, shared, shared, CommonFormat(layer, {Gemm::kLatentIn}),
           CommonFormat(layer, {Gemm::kLatentOut})}};
}

absl::Status WeightSource::Read(MatrixId id, DType dtype, std::span<std::byte> out) const {
  const Encoding stored = EncodingOf(id);
  if (stored.codes == CodeTypeOf(dtype)) return ReadCodes(id, out);

  const MatrixShape shape = ShapeOf(spec_, id.role);
  const std::size_t bytes = stored.BytesOf(shape);
  const auto codes = std::make_unique_for_overwrite<std::byte[]>(bytes);
  EXPERTD_RETURN_IF_ERROR(ReadCodes(id, {codes.get(), bytes}));
  const MatrixShape grid = stored.quantized() ? GridOf(shape, stored.block) : MatrixShape{};
  std::vector<float> scales(grid.elements());
  std::vector<std::int8_t> zero_points(grid.elements());
  if (stored.quantized()) {
    EXPERTD_RETURN_IF_ERROR(ReadScales(id, stored.block, scales));
    EXPERTD_RETURN_IF_ERROR(ReadZeroPoints(id, stored.block, zero_points));
    EXPERTD_ASSIGN_OR_RETURN(const float tensor_scale, ReadTensorScale(id));
    for (float& scale : scales) scale *= tensor_scale;
  }

  const std::int64_t row_bytes = stored.BytesOf({1, shape.inputs});
  ForEachRun(shape.outputs, row_bytes, [&](std::int64_t first, std::int64_t count) {
    std::vector<float> values(shape.inputs);
    for (std::int64_t row = first; row < first + count; ++row) {
      std::byte* target = &out[row * shape.inputs * SizeOf(dtype)];
      if (stored.quantized()) {
        const std::int64_t block = row / stored.block.outputs * grid.inputs;
        Dequantize(stored, &codes[row * row_bytes], &scales[block], &zero_points[block], values);
        Convert(DType::kF32, values.data(), dtype, target, shape.inputs);
      } else {
        Convert(InfoOf(stored.codes).storage, &codes[row * row_bytes], dtype, target, shape.inputs);
      }
    }
  });
  return absl::OkStatus();
}

absl::Status WeightSource::ReadZeroPoints(MatrixId /*id*/, MatrixShape /*block*/,
                                          std::span<std::int8_t> out) const {
  std::ranges::fill(out, 0);
  return absl::OkStatus();
}

absl::Status WeightSource::ReadAs(MatrixId id, CodeType type, std::span<std::byte> out) const {
  return EncodingOf(id).codes == type ? ReadCodes(id, out) : Read(id, InfoOf(type).storage, out);
}

absl::StatusOr<std::vector<float>> WeightSource::ReadValues(MatrixId id) const {
  std::vector<float> values(ShapeOf(spec_, id.role).elements());
  if (values.empty()) return values;
  EXPERTD_RETURN_IF_ERROR(Read(id, DType::kF32, std::as_writable_bytes(std::span(values))));
  return values;
}

absl::StatusOr<Parameters> WeightSource::ReadParameters(int layer) const {
  Parameters parameters;
  const LayerSpec spec = OwnSpec(layer);
  if (spec.router.at_caller)
    parameters[Role::kRouter].resize(ShapeOf(spec, Role::kRouter).elements());
  for (const MatrixId id : MatricesOf(spec, layer)) {
    if (!IsParameter(id.role)) continue;
    EXPERTD_ASSIGN_OR_RETURN(parameters[id.role], ReadValues(id));
  }
  for (const auto& [role, norm] :
       {std::pair(Role::kRouterGain, spec.router.input_norm),
        std::pair(Role::kLatentGain, spec.latent_norm),
        std::pair(Role::kOutputGain, spec.output_norm), std::pair(Role::kSumGain, spec.sum_norm)}) {
    if (!norm.has_gain) continue;
    for (float& gain : parameters[role]) gain += norm.gain_center;
  }
  if (const auto gain = parameters.extract(Role::kRouterGain)) {
    std::vector<float>& router = parameters[Role::kRouter];
    for (std::size_t i = 0; i < router.size(); ++i) {
      router[i] *= gain.mapped()[i % spec_.hidden_size];
    }
  }
  return parameters;
}

}  // namespace expertd
