#include "model/checkpoint/stored_matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <vector>

#include "base/mutex.h"
#include "base/parallel.h"
#include "base/status.h"
#include "tensor/dtype.h"

namespace expertd {
namespace {

// The first failure of several threads.
class SharedStatus {
 public:
  void Update(const absl::Status& status) {
    const MutexLock lock(mutex_);
    status_.Update(status);
  }

  absl::Status Get() const {
    const MutexLock lock(mutex_);
    return status_;
  }

 private:
  mutable Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

absl::Status ReadInParallel(const Slab& slab, std::int64_t offset, std::span<std::byte> out) {
  SharedStatus status;
  ForEachRun(std::ssize(out), 1, [&](std::int64_t first, std::int64_t count) {
    status.Update(slab.Read(offset + first, out.subspan(first, count)));
  });
  return status.Get();
}

// For elements of kSize bytes. A thread takes a narrow strip of the source's columns, so that it
// uses all of each cache line that it loads.
template <int kSize>
void Transpose(const StoredMatrix& matrix, const std::byte* source, std::byte* out) {
  const std::int64_t inputs = matrix.stored.BytesOf({1, matrix.shape.inputs}) / kSize;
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

// Fills `out` with `value_at(row, column)` of the stored block that each `wanted` block lies in.
template <typename Value, typename Reader>
absl::Status ForEachBlock(const StoredMatrix& matrix, MatrixShape wanted, std::span<Value> out,
                          const Reader& value_at) {
  const MatrixShape block = matrix.stored.block;
  const MatrixShape grid = GridOf(matrix.shape, wanted);
  for (int row = 0; row < grid.outputs; ++row) {
    const int output = matrix.first_output + row * wanted.outputs * matrix.output_step;
    for (int column = 0; column < grid.inputs; ++column) {
      EXPERTD_ASSIGN_OR_RETURN(const auto value, value_at(output / block.outputs,
                                                          column * wanted.inputs / block.inputs));
      out[std::int64_t{row} * grid.inputs + column] = static_cast<Value>(value);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<std::byte[]>> Slab::ReadAll() const {
  auto all = std::make_unique_for_overwrite<std::byte[]>(bytes);
  EXPERTD_RETURN_IF_ERROR(ReadInParallel(*this, 0, std::span(all.get(), bytes)));
  return all;
}

absl::StatusOr<bool> Slab::IsAllZero() const {
  std::vector<std::byte> chunk;
  constexpr std::int64_t kChunkBytes = 1 << 20;
  for (std::int64_t offset = 0; offset < bytes; offset += kChunkBytes) {
    chunk.resize(std::min(kChunkBytes, bytes - offset));
    EXPERTD_RETURN_IF_ERROR(Read(offset, chunk));
    if (std::ranges::count(chunk, std::byte{0}) != std::ssize(chunk)) return false;
  }
  return true;
}

Encoding StoredMatrix::encoding() const {
  Encoding own = stored;
  if (stored.block.outputs >= whole.outputs) {
    own.block.outputs = shape.outputs;
  } else if (output_step == 1) {
    // If this half begins within a block, only smaller blocks line up with the stored ones.
    own.block.outputs = std::gcd(first_output, stored.block.outputs);
  } else {
    own.block.outputs = 1;
  }
  return own;
}

Shape StoredMatrix::AsStored(MatrixShape sides) const {
  if (is_vector) return {sides.outputs};
  if (transposed) return {sides.inputs, sides.outputs};
  return {sides.outputs, sides.inputs};
}

absl::Status StoredMatrix::ReadCodes(std::span<std::byte> out) const {
  if (unpack != nullptr) return unpack(*this, out);
  return transposed ? ReadTransposed(static_cast<int>(SizeOf(codes.dtype())), out) : ReadRows(out);
}

absl::Status StoredMatrix::ReadTransposed(int element_bytes, std::span<std::byte> out) const {
  EXPERTD_ASSIGN_OR_RETURN(const auto all, codes.ReadAll());
  switch (element_bytes) {
    case 1:
      Transpose<1>(*this, all.get(), out.data());
      break;
    case 2:
      Transpose<2>(*this, all.get(), out.data());
      break;
    default:
      Transpose<4>(*this, all.get(), out.data());
  }
  return absl::OkStatus();
}

absl::Status StoredMatrix::ReadRows(std::span<std::byte> out) const {
  const std::int64_t row_bytes = stored.BytesOf({1, shape.inputs});
  if (output_step == 1) return ReadInParallel(codes, first_output * row_bytes, out);
  EXPERTD_ASSIGN_OR_RETURN(const auto all, codes.ReadAll());
  ForEachRun(shape.outputs, row_bytes, [&](std::int64_t first, std::int64_t count) {
    for (std::int64_t row = first; row < first + count; ++row) {
      std::copy_n(&all[(first_output + row * output_step) * row_bytes], row_bytes,
                  &out[row * row_bytes]);
    }
  });
  return absl::OkStatus();
}

absl::Status StoredMatrix::ReadScales(MatrixShape wanted, std::span<float> out) const {
  if (!scales) {
    std::ranges::fill(out, 1.0F);
    return absl::OkStatus();
  }
  EXPERTD_ASSIGN_OR_RETURN(const auto bytes, scales->ReadAll());
  const MatrixShape grid = GridOf(whole, stored.block);
  std::vector<float> values(grid.elements());
  Convert(scales->scale_type(), bytes.get(), DType::kF32, values.data(), grid.elements());
  const auto is_too_large = [](float scale) { return !(scale <= kMaxByteScale); };
  if (SizeOf(scales->dtype()) == 1) {
    if (const auto scale = std::ranges::find_if(values, is_too_large); scale != values.end()) {
      return Invalid(scales->name, " holds the scale ", *scale, "; the most supported is 2^",
                     std::ilogb(kMaxByteScale));
    }
  }
  return ForEachBlock(*this, wanted, out, [&](std::int64_t row, std::int64_t column) {
    return absl::StatusOr<float>(
        values[transposed ? column * grid.outputs + row : row * grid.inputs + column]);
  });
}

absl::Status StoredMatrix::ReadZeroPoints(MatrixShape wanted, std::span<std::int8_t> out) const {
  if (!zero_points) {
    std::ranges::fill(out, 0);
    return absl::OkStatus();
  }
  EXPERTD_ASSIGN_OR_RETURN(const auto points, zero_points->ReadAll());
  return ForEachBlock(*this, wanted, out, [&](int row, int column) {
    return zero_point_at(*this, points.get(), row, column);
  });
}

absl::StatusOr<float> StoredMatrix::ReadTensorScale() const {
  if (!tensor_scale) return 1;
  const Slab& number = tensor_scale->number;
  EXPERTD_ASSIGN_OR_RETURN(const auto bytes, number.ReadAll());
  float stored_value = 0;
  Convert(number.dtype(), bytes.get(), DType::kF32, &stored_value, 1);
  const float scale = tensor_scale->divides ? 1 / stored_value : stored_value;
  if (!std::isfinite(scale)) return Invalid(number.name, " holds the scale ", stored_value);
  return scale;
}

absl::StatusOr<std::string> StoredMatrix::Sample() const {
  constexpr std::int64_t kSampleBytes = 128;
  std::string sample = DTypeText(codes.dtype());
  const auto append = [&](const Slab& slab, std::int64_t offset, std::int64_t bytes) {
    const std::size_t start = sample.size();
    sample.resize(start + std::min(bytes, kSampleBytes));
    return slab.Read(offset, std::as_writable_bytes(std::span(sample)).subspan(start));
  };
  // The start of the middle row as it is stored, and of the row of scales that covers it.
  // Fingerprints depend on which bytes these are.
  const MatrixShape grid = GridOf(whole, stored.block);
  std::int64_t scale_row = 0;
  if (transposed) {
    const int row = shape.inputs / 2;
    const std::int64_t offset =
        stored.BytesOf({row, whole.outputs}) + stored.BytesOf({1, first_output});
    EXPERTD_RETURN_IF_ERROR(append(codes, offset, stored.BytesOf({1, shape.outputs})));
    scale_row = row / stored.block.inputs;
  } else {
    const int row = first_output + shape.outputs / 2 * output_step;
    EXPERTD_RETURN_IF_ERROR(
        append(codes, stored.BytesOf({row, shape.inputs}), stored.BytesOf({1, shape.inputs})));
    scale_row = row / stored.block.outputs;
  }
  if (scales) {
    const std::int64_t row_bytes = SizeOf(scales->dtype()) * AsStored(grid).back();
    EXPERTD_RETURN_IF_ERROR(append(*scales, scale_row * row_bytes, row_bytes));
  }
  return sample;
}

}  // namespace expertd
