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
  const std::int64_t row_bytes = stored.BytesOf({1, shape.inputs});
  if (!transposed && output_step == 1) return ReadInParallel(codes, first_output * row_bytes, out);

  if (transposed && InfoOf(stored.codes).bits < 8) {
    return absl::UnimplementedError("codes that share a byte cannot be transposed");
  }
  const auto all = std::make_unique_for_overwrite<std::byte[]>(codes.bytes);
  EXPERTD_RETURN_IF_ERROR(ReadInParallel(codes, 0, std::span(all.get(), codes.bytes)));
  if (transposed) {
    switch (SizeOf(codes.dtype())) {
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
  std::vector<std::byte> bytes(scales->bytes);
  EXPERTD_RETURN_IF_ERROR(scales->Read(0, bytes));
  const DType dtype = scales->HoldsExponents() ? DType::kF8E8M0 : scales->dtype();
  const MatrixShape block = stored.block;
  const MatrixShape own = GridOf(whole, block);
  std::vector<float> values(own.elements());
  Convert(dtype, bytes.data(), DType::kF32, values.data(), own.elements());
  const MatrixShape grid = GridOf(shape, wanted);
  for (std::int64_t row = 0; row < grid.outputs; ++row) {
    const std::int64_t output = (first_output + row * wanted.outputs * output_step) / block.outputs;
    for (int column = 0; column < grid.inputs; ++column) {
      const std::int64_t input = column * wanted.inputs / block.inputs;
      const float scale =
          values[transposed ? input * own.outputs + output : output * own.inputs + input];
      if (std::isfinite(max_scale) && !(scale <= max_scale)) {
        return Invalid(scales->name, " holds the scale ", scale, "; the most supported is 2^",
                       std::ilogb(max_scale));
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
