// Element types and tensor views. Part of the client's public interface: standard library only.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace expertd {

// Up to kF8E4M3 the values are those of `expertd.v1.DType`. The rest occur only in checkpoints.
enum class DType : std::uint8_t {
  kBF16 = 1,
  kF16 = 2,
  kF32 = 3,
  kI32 = 4,
  kI64 = 5,
  kF8E4M3 = 6,
  kI8 = 253,
  kF8E8M0 = 254,
  kU8 = 255,
};

constexpr std::int64_t SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kF8E4M3:
    case DType::kF8E8M0:
    case DType::kI8:
    case DType::kU8:
      return 1;
    case DType::kBF16:
    case DType::kF16:
      return 2;
    case DType::kF32:
    case DType::kI32:
      return 4;
    case DType::kI64:
      return 8;
  }
  return 0;
}

// Whether it holds real numbers without the help of a scale.
constexpr bool IsFloat(DType dtype) {
  return dtype == DType::kBF16 || dtype == DType::kF16 || dtype == DType::kF32;
}

// The type of a layer's output, unless a request names another.
constexpr DType DefaultOutputType(DType input, bool partial_sum) {
  if (partial_sum) return DType::kF32;
  return IsFloat(input) ? input : DType::kBF16;
}

// The name that safetensors uses, such as "BF16".
std::string_view NameOf(DType dtype);

using Shape = std::vector<std::int64_t>;

// Row-major, little-endian elements in memory that someone else owns.
template <typename Byte>
struct BasicTensorView {
  DType dtype = DType::kBF16;
  Shape shape;
  std::span<Byte> bytes;
};

using TensorView = BasicTensorView<const std::byte>;
using MutableTensorView = BasicTensorView<std::byte>;

inline TensorView AsConst(const MutableTensorView& view) {
  return {view.dtype, view.shape, view.bytes};
}

}  // namespace expertd
