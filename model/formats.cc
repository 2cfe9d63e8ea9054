#include "model/formats.h"

#include <cstdlib>

namespace expertd {

CodeType CodeTypeOf(DType dtype) {
  for (const CodeType type : {CodeType::kF32, CodeType::kBF16, CodeType::kF16, CodeType::kE4M3}) {
    if (InfoOf(type).storage == dtype) return type;
  }
  std::abort();
}

Encoding EncodingFor(Format format, MatrixShape shape) {
  Encoding encoding = InfoOf(format).weights;
  if (encoding.block.outputs == kWholeSide) encoding.block.outputs = shape.outputs;
  if (encoding.block.inputs == kWholeSide) encoding.block.inputs = shape.inputs;
  encoding.fp8_activations = HasFp8Activations(format);
  return encoding;
}

bool Holds(Format format, const Encoding& stored, MatrixShape shape) {
  const Encoding held = EncodingFor(format, shape);
  // Whether each held block lies within one stored block, along this side.
  const auto aligned = [&](int MatrixShape::* side) {
    return stored.block.*side >= shape.*side || stored.block.*side % held.block.*side == 0;
  };
  const bool exact_scales = held.scale_type == DType::kF32 || held.scale_type == stored.scale_type;
  const bool nothing_lost = (held.has_zero_points || !stored.has_zero_points) &&
                            (held.has_tensor_scale || !stored.has_tensor_scale) &&
                            (stored.fp8_activations || !held.fp8_activations);
  return stored.codes == held.codes && exact_scales && nothing_lost &&
         shape.inputs % InfoOf(format).input_multiple == 0 && aligned(&MatrixShape::outputs) &&
         aligned(&MatrixShape::inputs);
}

}  // namespace expertd
