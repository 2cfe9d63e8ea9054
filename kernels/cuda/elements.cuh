// Loading and storing runs of elements as floats.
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

inline constexpr int kRun = 8;
using FloatRun = Packet<float, kRun>;

__device__ inline void MultiplyRun(FloatRun& run, const FloatRun& factors) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) run.at[i] *= factors.at[i];
}

// What takes a group's largest magnitude to E4M3's, and back. A group of zeros stays finite.
struct Fp8Scale {
  __device__ explicit Fp8Scale(float largest) {
    value = fmaxf(largest, 1e-10F) * (1.0F / 448);
    // One Newton step rounds it as a division would, which decides the ties among BF16 inputs.
    const float estimate = __fdividef(1, value);
    inverse = fmaf(fmaf(-value, estimate, 1), estimate, estimate);
  }

  float value;
  float inverse;
};

// Calls `visit` with a value of the element type that a floating-point `dtype` names.
template <typename Visitor>
__device__ void WithElement(DType dtype, const Visitor& visit) {
  if (dtype == DType::kBF16) {
    visit(__nv_bfloat16{});
  } else if (dtype == DType::kF16) {
    visit(__half{});
  } else {
    visit(float{});
  }
}

template <typename Element>
__device__ bool IsWholeAlignedRun(const Element* first, int count) {
  return count >= kRun &&
         reinterpret_cast<std::uintptr_t>(first) % alignof(Packet<Element, kRun>) == 0;
}

// Past `count` elements it holds zeros, and reads nothing.
template <typename Element>
__device__ Packet<Element, kRun> LoadPacket(const Element* first, int count) {
  if (IsWholeAlignedRun(first, count))
    return *reinterpret_cast<const Packet<Element, kRun>*>(first);
  Packet<Element, kRun> packet;
#pragma unroll
  for (int i = 0; i < kRun; ++i) packet.at[i] = i < count ? first[i] : Element{};
  return packet;
}

// LoadPacket from element `index` on, as floats.
__device__ inline FloatRun LoadRun(const void* data, DType dtype, std::int64_t index, int count) {
  FloatRun run;
  WithElement(dtype, [&]<typename Element>(Element) {
    run = LoadPacket(static_cast<const Element*>(data) + index, count).template As<float>();
  });
  return run;
}

// Stores at most `count` elements of `run`, from element `index` on.
__device__ inline void StoreRun(const FloatRun& run, void* data, DType dtype, std::int64_t index,
                                int count) {
  WithElement(dtype, [&]<typename Element>(Element) {
    Element* first = static_cast<Element*>(data) + index;
    const auto packet = run.As<Element>();
    if (IsWholeAlignedRun(first, count)) {
      *reinterpret_cast<Packet<Element, kRun>*>(first) = packet;
      return;
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < count) first[i] = packet.at[i];
    }
  });
}

}  // namespace expertd::gpu
