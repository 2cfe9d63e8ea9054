#include "model/formats.h"

#include "tensor/dtype.h"

namespace expertd {

Encoding EncodingFor(Format format, DType compute_type, MatrixShape shape) {
  if (format == Format::kFp8Block) return {DType::kF8E4M3, {kFp8Group, kFp8Group}};
  if (format == Format::kFp8Channel) return {DType::kF8E4M3, {1, shape.inputs}};
  if (format == Format::kMxfp4) return {DType::kU8, {1, kMxfp4Group}};
  return {compute_type, shape};
}

bool Holds(Format format, const Encoding& stored, MatrixShape shape) {
  const Encoding held = EncodingFor(format, DType::kBF16, shape);
  const auto aligned = [&](int MatrixShape::* side) {
    return stored.block.*side >= shape.*side || stored.block.*side % held.block.*side == 0;
  };
  return stored.dtype == held.dtype && aligned(&MatrixShape::outputs) &&
         aligned(&MatrixShape::inputs);
}

std::string FormatName(Format format, DType compute_type) {
  if (format == Format::kFp8Block) return "FP8_BLOCK";
  if (format == Format::kFp8Channel) return "FP8_CHANNEL";
  return format == Format::kMxfp4 ? "MXFP4" : DTypeText(compute_type);
}

}  // namespace expertd
