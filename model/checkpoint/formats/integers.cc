// In a word, the first number lies in the lowest bits, and each is stored plus half its range.
#include "model/checkpoint/formats/integers.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/parallel.h"
#include "base/status.h"
#include "model/checkpoint/formats/scales.h"
#include "tensor/dtype.h"

namespace expertd::integers {
namespace {

constexpr int kWordBits = 32;
constexpr int kInputMultiple = InfoOf(Format::kInt4Group32).input_multiple;

// Which of an AWQ word's nibbles holds each of its outputs.
constexpr std::array kAwqNibbles = {0, 4, 1, 5, 2, 6, 3, 7};

int BitsOf(const StoredMatrix& matrix) { return InfoOf(matrix.stored.codes).bits; }
int PerWord(const StoredMatrix& matrix) { return kWordBits / BitsOf(matrix); }
int HalfRange(const StoredMatrix& matrix) { return 1 << (BitsOf(matrix) - 1); }

// Number `position` of word number `word`, as it is stored.
int NumberAt(const StoredMatrix& matrix, const std::byte* words, std::int64_t word, int position) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, words + word * sizeof bits, sizeof bits);
  return static_cast<int>(bits >> (position * BitsOf(matrix))) & (2 * HalfRange(matrix) - 1);
}

// In a tensor whose rows have a number for each of the whole matrix's outputs.
int NumberOfOutput(const StoredMatrix& matrix, const std::byte* words, std::int64_t row, int output,
                   bool awq) {
  const int per_word = PerWord(matrix);
  const int position = output % per_word;
  return NumberAt(matrix, words, row * CeilDiv(matrix.whole.outputs, per_word) + output / per_word,
                  awq ? kAwqNibbles[position] : position);
}

// CodeType::kI4 is stored plus half its range too, and kI8 is not.
void RemoveOffsets(const StoredMatrix& matrix, std::span<std::byte> codes) {
  if (matrix.stored.codes != CodeType::kI8) return;
  for (std::byte& code : codes) code ^= std::byte{0x80};
}

absl::Status CheckDType(const Slab& slab, DType dtype) {
  if (slab.dtype() == dtype) return absl::OkStatus();
  return Invalid(slab.name, ": expected ", DTypeText(dtype), ", got ", DTypeText(slab.dtype()));
}

// Widths can differ by module, so the codes' shape decides. `shape_for` gives it for so many
// numbers to a word.
template <typename Shapes>
absl::Status ChooseWidth(const MatrixTensors& tensors, StoredMatrix& matrix,
                         const Shapes& shape_for) {
  if (matrix.is_vector || matrix.whole.inputs % kInputMultiple != 0) {
    return Invalid(matrix.codes.name, ": packed integers need a matrix with a multiple of ",
                   kInputMultiple, " inputs, got ", matrix.whole.inputs);
  }
  for (const CodeType type : {CodeType::kI8, CodeType::kI4}) {
    matrix.stored.codes = type;
    if (tensors.HasShape(matrix.codes, {shape_for(PerWord(matrix))})) return absl::OkStatus();
  }
  const absl::Status mismatch = tensors.CheckShape(matrix.codes, {shape_for(PerWord(matrix))});
  return Invalid(mismatch.message(), "; integers must have 4 or 8 bits");
}

absl::Status OpenZeroPoints(const MatrixTensors& tensors, const char* suffix, DType dtype,
                            const std::vector<Shape>& shapes, StoredMatrix& matrix) {
  EXPERTD_ASSIGN_OR_RETURN(const Slab points, tensors.Open({suffix}));
  EXPERTD_RETURN_IF_ERROR(CheckDType(points, dtype));
  matrix.zero_points = points;
  matrix.stored.has_zero_points = true;
  return tensors.CheckShape(points, shapes);
}

// The group of each input. Only the natural order is served.
absl::Status OpenGroupIndex(const MatrixTensors& tensors, const char* suffix,
                            StoredMatrix& matrix) {
  if (!tensors.Has({suffix})) return absl::OkStatus();
  EXPERTD_ASSIGN_OR_RETURN(const Slab groups, tensors.Open({suffix}));
  EXPERTD_RETURN_IF_ERROR(CheckDType(groups, DType::kI32));
  matrix.group_index = groups;
  return tensors.CheckShape(groups, {{matrix.whole.inputs}});
}

absl::Status CheckGroupIndex(const StoredMatrix& matrix) {
  if (!matrix.group_index) return absl::OkStatus();
  std::vector<std::int32_t> groups(matrix.whole.inputs);
  EXPERTD_RETURN_IF_ERROR(matrix.group_index->Read(0, std::as_writable_bytes(std::span(groups))));
  for (int input = 0; input < matrix.whole.inputs; ++input) {
    if (groups[input] == input / matrix.stored.block.inputs) continue;
    return Invalid(matrix.group_index->name,
                   " reorders the inputs: act-order (desc_act) is not supported");
  }
  return absl::OkStatus();
}

// compressed-tensors.

absl::Status UnpackRows(const StoredMatrix& matrix, std::span<std::byte> out) {
  EXPERTD_RETURN_IF_ERROR(matrix.ReadRows(out));
  RemoveOffsets(matrix, out);
  return CheckGroupIndex(matrix);
}

absl::StatusOr<int> ByteZeroPoint(const StoredMatrix& matrix, const std::byte* points, int row,
                                  int column) {
  const std::int64_t columns = GridOf(matrix.whole, matrix.stored.block).inputs;
  const auto point = std::to_integer<std::int8_t>(points[row * columns + column]);
  if (point >= -HalfRange(matrix) && point < HalfRange(matrix)) return point;
  return Invalid(matrix.codes.name, "'s zero point ", int{point}, " does not fit in its ",
                 BitsOf(matrix), " bits");
}

// Here a word holds the points of consecutive rows.
absl::StatusOr<int> PackedZeroPoint(const StoredMatrix& matrix, const std::byte* points, int row,
                                    int column) {
  const std::int64_t columns = GridOf(matrix.whole, matrix.stored.block).inputs;
  const std::int64_t word = row / PerWord(matrix) * columns + column;
  return NumberAt(matrix, points, word, row % PerWord(matrix)) - HalfRange(matrix);
}

absl::Status DescribeScales(const MatrixTensors& tensors, const Quantization& quantization,
                            StoredMatrix& matrix) {
  EXPERTD_ASSIGN_OR_RETURN(const Slab scales, tensors.Open({"_scale"}));
  EXPERTD_RETURN_IF_ERROR(SetScales(tensors, quantization, scales, matrix));
  if (!tensors.Has({"_zero_point"})) {
    if (!quantization.asymmetric) return absl::OkStatus();
    return tensors.Open({"_zero_point"}).status();  // Early versions left them out.
  }
  EXPERTD_ASSIGN_OR_RETURN(const Slab points, tensors.Open({"_zero_point"}));
  const auto [rows, columns] = GridOf(matrix.whole, matrix.stored.block);
  if (points.dtype() == DType::kI8) {
    matrix.zero_point_at = ByteZeroPoint;
    std::vector<Shape> shapes = {{rows, columns}};
    if (columns == 1) shapes.push_back({rows});
    return OpenZeroPoints(tensors, "_zero_point", DType::kI8, shapes, matrix);
  }
  matrix.zero_point_at = PackedZeroPoint;
  return OpenZeroPoints(tensors, "_zero_point", DType::kI32,
                        {{CeilDiv(rows, PerWord(matrix)), columns}}, matrix);
}

absl::Status DescribeBytes(const MatrixTensors& tensors, const Quantization& quantization,
                           StoredMatrix& matrix) {
  if (matrix.is_vector) return Invalid(matrix.codes.name, ": a vector cannot be quantised");
  matrix.transposed = false;
  matrix.stored.codes = CodeType::kI8;
  EXPERTD_RETURN_IF_ERROR(tensors.CheckShape(matrix.codes, {matrix.AsStored(matrix.whole)}));
  return DescribeScales(tensors, quantization, matrix);
}

absl::Status DescribePacked(const MatrixTensors& tensors, const Quantization& quantization,
                            StoredMatrix& matrix) {
  matrix.transposed = false;
  matrix.unpack = UnpackRows;
  EXPERTD_RETURN_IF_ERROR(ChooseWidth(tensors, matrix, [&](int per_word) {
    return Shape{matrix.whole.outputs, matrix.whole.inputs / per_word};
  }));
  // It repeats what config.json says. Opening a tensor counts as using it.
  if (tensors.Has({"_shape"})) EXPERTD_RETURN_IF_ERROR(tensors.Open({"_shape"}).status());
  EXPERTD_RETURN_IF_ERROR(OpenGroupIndex(tensors, "_g_idx", matrix));
  return DescribeScales(tensors, quantization, matrix);
}

// GPTQ and AWQ.

absl::Status UnpackGptq(const StoredMatrix& matrix, std::span<std::byte> out) {
  EXPERTD_RETURN_IF_ERROR(matrix.ReadTransposed(kWordBits / 8, out));
  RemoveOffsets(matrix, out);
  return CheckGroupIndex(matrix);
}

absl::Status UnpackAwq(const StoredMatrix& matrix, std::span<std::byte> out) {
  EXPERTD_ASSIGN_OR_RETURN(const auto words, matrix.codes.ReadAll());
  const std::int64_t row_bytes = matrix.shape.inputs / 2;
  ForEachRun(matrix.shape.outputs, row_bytes, [&](std::int64_t first, std::int64_t count) {
    for (std::int64_t pair = 0; pair < row_bytes; ++pair) {
      for (std::int64_t row = first; row < first + count; ++row) {
        const auto output = static_cast<int>(matrix.first_output + row * matrix.output_step);
        const int low = NumberOfOutput(matrix, words.get(), 2 * pair, output, /*awq=*/true);
        const int high = NumberOfOutput(matrix, words.get(), 2 * pair + 1, output, /*awq=*/true);
        out[row * row_bytes + pair] = static_cast<std::byte>(low | high << 4);
      }
    }
  });
  return absl::OkStatus();
}

template <QweightLayout kLayout>
absl::StatusOr<int> QweightZeroPoint(const StoredMatrix& matrix, const std::byte* points,
                                     int output, int group) {
  int point = NumberOfOutput(matrix, points, group, output, kLayout == QweightLayout::kAwq);
  if (kLayout == QweightLayout::kGptqV1 && ++point == 2 * HalfRange(matrix)) {
    return Invalid(matrix.codes.name,
                   ": its qzeros holds a zero point that tools read as either 0 or ", point,
                   "; export the model as gptq_v2");
  }
  return point - HalfRange(matrix);
}

absl::Status DescribeQweight(const MatrixTensors& tensors, const Quantization& quantization,
                             StoredMatrix& matrix) {
  EXPERTD_RETURN_IF_ERROR(About(matrix.codes.name, quantization.qweight_layout.status()));
  const auto [outputs, inputs] = matrix.whole;
  const bool awq = *quantization.qweight_layout == QweightLayout::kAwq;
  matrix.transposed = true;
  EXPERTD_RETURN_IF_ERROR(ChooseWidth(tensors, matrix, [&](int per_word) {
    return awq ? Shape{inputs, outputs / per_word} : Shape{inputs / per_word, outputs};
  }));
  if (awq && (matrix.stored.codes != CodeType::kI4 || outputs % PerWord(matrix) != 0)) {
    return Invalid(matrix.codes.name, ": AWQ needs 4 bits, and a multiple of 8 outputs");
  }
  matrix.unpack = awq ? UnpackAwq : UnpackGptq;
  switch (*quantization.qweight_layout) {
    case QweightLayout::kGptqV1:
      matrix.zero_point_at = QweightZeroPoint<QweightLayout::kGptqV1>;
      break;
    case QweightLayout::kGptqV2:
      matrix.zero_point_at = QweightZeroPoint<QweightLayout::kGptqV2>;
      break;
    case QweightLayout::kAwq:
      matrix.zero_point_at = QweightZeroPoint<QweightLayout::kAwq>;
      break;
  }
  EXPERTD_ASSIGN_OR_RETURN(const Slab scales, tensors.Open({".scales"}));
  EXPERTD_RETURN_IF_ERROR(SetScales(tensors, quantization, scales, matrix));
  const auto [rows, groups] = GridOf(matrix.whole, matrix.stored.block);
  if (rows != outputs) return Invalid(scales.name, ": expected scales for each output");
  if (!awq) EXPERTD_RETURN_IF_ERROR(OpenGroupIndex(tensors, ".g_idx", matrix));
  // AutoGPTQ gives every module a bias, of zeros where the model has none.
  EXPERTD_RETURN_IF_ERROR(tensors.IgnoreIfAllZero({".bias"}));
  return OpenZeroPoints(tensors, ".qzeros", DType::kI32,
                        {{groups, CeilDiv(outputs, PerWord(matrix))}}, matrix);
}

}  // namespace

StoredFormat BytesRow() {
  return {.description = "INT8",
          .code_suffixes = {""},
          .code_dtypes = {DType::kI8},
          .telltale_suffixes = {"_scale"},
          .methods = {"compressed-tensors", "modelopt"},
          .describe = DescribeBytes};
}

StoredFormat PackedRow() {
  return {.description = "INT4 or INT8 in weight_packed",
          .code_suffixes = {"_packed"},
          .code_dtypes = {DType::kI32},
          .methods = {"auto-round", "compressed-tensors"},
          .describe = DescribePacked};
}

StoredFormat QweightRow() {
  return {.description = "INT4 or INT8 in qweight",
          .code_suffixes = {".qweight"},
          .code_dtypes = {DType::kI32},
          .describe = DescribeQweight};
}

}  // namespace expertd::integers
