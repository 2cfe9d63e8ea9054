#include "model/checkpoint/stored_matrix.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <numeric>
#include <vector>

#include "base/parallel.h"
#include "base/status.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

absl::Status ReadInParallel(const Slab& slab, std::int64_t offset, std::span<std::byte> out) {
  std::mutex mutex;
  absl::Status status;
  ForEachRun(std::ssize(out), 1, [&](std::int64_t first, std::int64_t count) {
    const absl::Status read = slab.Read(offset + first, out.subspan(first, count));
    const std::lock_guard lock(mutex);
    status.Update(read);
  });
  return status;
}

// Each run of rows takes a narrow strip of the source, whose cache lines it then uses up.
template <int kSize>
void Transpose(const StoredMatrix& matrix, const std::byte* source, std::byte* out) {
  const std::int64_t inputs = matrix.shape.inputs;
  ForEachRun(matrix.shape.outputs, inputs * kSize, [&](std::int64_t first, std::int64_t count) {
    for (std::int64_t input = 0; input < inputs; ++input) {
      const std::byte* row = source + (input * matrix.whole.outputs + matrix.first_output) * kSize;
      for (std::int64_t output = first; output < first + count; ++output) {
        std::memcpy(out + (output * inputs + input) * kSize,
                    row + output * matrix.output_step * kSize, kSize);
      }
    }
  });
}

}  // namespace

Encoding StoredMatrix::encoding() const {
  if (!scales) return {CodeTypeOf(codes.dtype()), shape};
  // A half that begins within a block has its own blocks cut finer.
  const int outputs = block.outputs >= whole.outputs ? shape.outputs
                      : output_step == 1             ? std::gcd(first_output, block.outputs)
                                                     : 1;
  if (codes.dtype() == DType::kU8)
    return {CodeType::kE2M1, {outputs, block.inputs}, DType::kF8E8M0};
  return {CodeTypeOf(codes.dtype()), {outputs, block.inputs}};
}

absl::Status StoredMatrix::ReadCodes(std::span<std::byte> out) const {
  const std::int64_t row_bytes = encoding().BytesOf({1, shape.inputs});
  if (!transposed && output_step == 1) return ReadInParallel(codes, first_output * row_bytes, out);

  const auto all = std::make_unique_for_overwrite<std::byte[]>(codes.bytes);
  EXPERTD_RETURN_IF_ERROR(ReadInParallel(codes, 0, std::span(all.get(), codes.bytes)));
  if (transposed) {
    const std::int64_t size = SizeOf(codes.dtype());
    (size == 1   ? Transpose<1>
     : size == 2 ? Transpose<2>
                 : Transpose<4>)(*this, all.get(), out.data());
    return absl::OkStatus();
  }
  ForEachRun(shape.outputs, row_bytes, [&](std::int64_t first, std::int64_t count) {
    for (std::int64_t row = first; row < first + count; ++row) {
      std::copy_n(&all[(first_output + row * output_step) * row_bytes], row_bytes,
                  &out[row * row_bytes]);
    }
  });
  return absl::OkStatus();
}

absl::Status StoredMatrix::ReadScales(MatrixShape wanted, std::span<float> out) const {
  if (!scales) return Invalid(codes.name, " has no scales");
  std::vector<std::byte> stored(scales->bytes);
  EXPERTD_RETURN_IF_ERROR(scales->Read(0, stored));
  const DType dtype = scales->dtype() == DType::kU8 ? DType::kF8E8M0 : scales->dtype();
  const MatrixShape own = GridOf(whole, block);
  std::vector<float> values(own.elements());
  Convert(dtype, stored.data(), DType::kF32, values.data(), own.elements());
  const MatrixShape grid = GridOf(shape, wanted);
  for (std::int64_t row = 0; row < grid.outputs; ++row) {
    const std::int64_t output = (first_output + row * wanted.outputs * output_step) / block.outputs;
    for (int column = 0; column < grid.inputs; ++column) {
      const std::int64_t input = column * wanted.inputs / block.inputs;
      const float scale =
          values[transposed ? input * own.outputs + output : output * own.inputs + input];
      if (codes.dtype() == DType::kU8 && !(scale <= InfoOf(Format::kMxfp4).max_scale)) {
        return Invalid(scales->name, " holds the scale ", scale, "; the most supported is 2^64");
      }
      out[row * grid.inputs + column] = scale;
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> StoredMatrix::Sample() const {
  constexpr std::int64_t kSampleBytes = 128;
  std::string sample = DTypeText(codes.dtype());
  const auto append = [&](const Slab& slab, std::int64_t offset, std::int64_t bytes) {
    const std::size_t start = sample.size();
    sample.resize(start + std::min(bytes, kSampleBytes));
    return slab.Read(offset, std::as_writable_bytes(std::span(sample)).subspan(start));
  };
  // The start of the middle row, as it is stored.
  const Encoding stored = encoding();
  const int row = transposed ? shape.inputs / 2 : first_output + shape.outputs / 2 * output_step;
  const std::int64_t offset =
      transposed ? stored.BytesOf({row, whole.outputs}) + stored.BytesOf({1, first_output})
                 : stored.BytesOf({row, shape.inputs});
  EXPERTD_RETURN_IF_ERROR(
      append(codes, offset, stored.BytesOf({1, transposed ? shape.outputs : shape.inputs})));
  if (scales) {
    const MatrixShape grid = GridOf(whole, block);
    const std::int64_t line = SizeOf(scales->dtype()) * (transposed ? grid.outputs : grid.inputs);
    EXPERTD_RETURN_IF_ERROR(
        append(*scales, row / (transposed ? block.inputs : block.outputs) * line, line));
  }
  return sample;
}

}  // namespace expertd
