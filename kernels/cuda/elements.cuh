// Loading and storing runs of elements as floats.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>

#include "expertd/tensor.h"

namespace expertd::gpu {

// Neighbouring elements that move in one access.
template <typename Element, int kCount>
struct alignas(sizeof(Element) * kCount < 16 ? sizeof(Element) * kCount : 16) Packet {
  Element at[kCount];

  template <typename To>
  __device__ Packet<To, kCount> As() const {
    Packet<To, kCount> converted;
#pragma unroll
    for (int i = 0; i < kCount; ++i) converted.at[i] = static_cast<To>(static_cast<float>(at[i]));
    return converted;
  }
};

inline constexpr int kRun = 8;
using FloatRun = Packet<float, kRun>;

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

__device__ inline bool IsWholeAlignedRun(const void* first, int count) {
  return count >= kRun && reinterpret_cast<std::uintptr_t>(first) % 16 == 0;
}

// The run that begins at element `index`. Past `count` elements it holds zeros, and reads nothing.
__device__ inline FloatRun LoadRun(const void* data, DType dtype, std::int64_t index, int count) {
  FloatRun run;
  WithElement(dtype, [&]<typename Element>(Element) {
    const Element* first = static_cast<const Element*>(data) + index;
    if (IsWholeAlignedRun(first, count)) {
      const auto packet = *reinterpret_cast<const Packet<Element, kRun>*>(first);
      run = packet.template As<float>();
      return;
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) run.at[i] = i < count ? static_cast<float>(first[i]) : 0.0F;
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
