// Vectorised loads, stores and conversions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "expertd/tensor.h"

namespace expertd::gpu {

// Each is one instruction.
__device__ inline void ConvertTwo(float2 values, __nv_bfloat16* two) {
  *reinterpret_cast<__nv_bfloat162*>(two) = __float22bfloat162_rn(values);
}
__device__ inline void ConvertTwo(float2 values, __half* two) {
  *reinterpret_cast<__half2*>(two) = __float22half2_rn(values);
}
__device__ inline void ConvertTwo(float2 values, __nv_fp8_e4m3* two) {
  *reinterpret_cast<__nv_fp8x2_e4m3*>(two) = __nv_fp8x2_e4m3(values);
}

// Neighbouring elements that move in one access.
template <typename Element, int kCount>
struct alignas(sizeof(Element) * kCount < 16 ? sizeof(Element) * kCount : 16) Packet {
  Element at[kCount];

  template <typename To>
  __device__ Packet<To, kCount> As() const {
    Packet<To, kCount> converted;
    if constexpr (std::is_same_v<Element, float> && sizeof(To) < 4 && kCount > 1) {
#pragma unroll
      for (int i = 0; i < kCount; i += 2) ConvertTwo({at[i], at[i + 1]}, &converted.at[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) converted.at[i] = static_cast<To>(static_cast<float>(at[i]));
    }
    return converted;
  }
};

// The bits of `values.As<To>()`. FP8 codes come in whole words, which the compiler would otherwise
// assemble byte by byte.
template <typename To, int kCount>
__device__ auto BitsAs(const Packet<float, kCount>& values) {
  if constexpr (std::is_same_v<To, __nv_fp8_e4m3> && kCount % 4 == 0) {
    Packet<std::uint32_t, kCount / 4> words;
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      const float* four = &values.at[4 * i];
      words.at[i] = __nv_fp8x4_e4m3(float4{four[0], four[1], four[2], four[3]}).__x;
    }
    return words;
  } else {
    return values.template As<To>();
  }
}

// The usual count: 16 bytes in BF16.
inline constexpr int kPacketSize = 8;
using FloatPacket = Packet<float, kPacketSize>;

__device__ inline void MultiplyBy(FloatPacket& values, const FloatPacket& factors) {
#pragma unroll
  for (int i = 0; i < kPacketSize; ++i) values.at[i] *= factors.at[i];
}

// NaN is passed over.
template <int kCount>
__device__ float LargestMagnitude(const Packet<float, kCount>& values) {
  float largest = 0;
  for (const float value : values.at) largest = fmaxf(largest, fabsf(value));
  return largest;
}

template <typename Element>
constexpr DType DTypeOf() {
  if constexpr (std::is_same_v<Element, __nv_bfloat16>) {
    return DType::kBF16;
  } else if constexpr (std::is_same_v<Element, __half>) {
    return DType::kF16;
  } else {
    static_assert(std::is_same_v<Element, __nv_fp8_e4m3>, "not a type of activations");
    return DType::kF8E4M3;
  }
}

// Calls `visit` with a value of the element type that a floating-point `dtype` names.
#pragma nv_exec_check_disable
template <typename Visitor>
__host__ __device__ void WithElement(DType dtype, const Visitor& visit) {
  if (dtype == DType::kBF16) {
    visit(__nv_bfloat16{});
  } else if (dtype == DType::kF16) {
    visit(__half{});
  } else {
    visit(float{});
  }
}

template <typename Element>
__device__ bool IsWholeAndAligned(const Element* first, int count) {
  return count >= kPacketSize &&
         reinterpret_cast<std::uintptr_t>(first) % alignof(Packet<Element, kPacketSize>) == 0;
}

// Past `count` elements it holds zeros, and reads nothing.
template <typename Element>
__device__ Packet<Element, kPacketSize> LoadPacket(const Element* first, int count) {
  if (IsWholeAndAligned(first, count)) {
    return *reinterpret_cast<const Packet<Element, kPacketSize>*>(first);
  }
  Packet<Element, kPacketSize> packet;
#pragma unroll
  for (int i = 0; i < kPacketSize; ++i) packet.at[i] = i < count ? first[i] : Element{};
  return packet;
}

// LoadPacket from element `index` on, as floats.
__device__ inline FloatPacket LoadFloats(const void* data, DType dtype, std::int64_t index,
                                         int count) {
  FloatPacket values;
  WithElement(dtype, [&]<typename Element>(Element) {
    values = LoadPacket(static_cast<const Element*>(data) + index, count).template As<float>();
  });
  return values;
}

// Stores at most `count` elements of `values`, from element `index` on.
__device__ inline void StoreFloats(const FloatPacket& values, void* data, DType dtype,
                                   std::int64_t index, int count) {
  WithElement(dtype, [&]<typename Element>(Element) {
    Element* first = static_cast<Element*>(data) + index;
    const auto packet = values.As<Element>();
    if (IsWholeAndAligned(first, count)) {
      *reinterpret_cast<Packet<Element, kPacketSize>*>(first) = packet;
      return;
    }
#pragma unroll
    for (int i = 0; i < kPacketSize; ++i) {
      if (i < count) first[i] = packet.at[i];
    }
  });
}

}  // namespace expertd::gpu
