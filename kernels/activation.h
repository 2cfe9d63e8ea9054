// The function between an expert's two GEMMs, for the CPU and the GPU alike.
#pragma once

#include <cmath>
#include <type_traits>

#include "model/activation.h"

#ifdef __CUDACC__
#define EXPERTD_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define EXPERTD_HOST_DEVICE inline
#endif

namespace expertd {

#ifdef __CUDACC__
// Subnormals count as zero in these. The intrinsics would spend as much again on them.
__device__ inline float Exp(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.442695041F));
  return x;
}

__device__ inline float Reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float Sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

// value * sigmoid(x).
EXPERTD_HOST_DEVICE float TimesSigmoid(float value, float x) {
#ifdef __CUDA_ARCH__
  return value * Reciprocal(1.0F + Exp(-x));
#else
  return value / (1.0F + std::exp(-x));
#endif
}

// About x near 0, and never beyond `cap`, which is positive.
EXPERTD_HOST_DEVICE float SoftCap(float x, float cap) {
#ifdef __CUDA_ARCH__
  return cap * tanhf(x * Reciprocal(cap));
#else
  return cap * std::tanh(x / cap);
#endif
}

EXPERTD_HOST_DEVICE float SqrtSoftplus(float x) {
  const float positive_part = x > 0 ? x : 0;
#ifdef __CUDA_ARCH__
  return Sqrt(positive_part + log1pf(Exp(-fabsf(x))));
#else
  return std::sqrt(positive_part + std::log1p(std::exp(-std::abs(x))));
#endif
}

// NaN stays NaN. With no gate, pass the one sum as `gate`, and 1 as `up`.
template <Function kFunction>
EXPERTD_HOST_DEVICE float Activate(const Activation& activation, float gate, float up) {
  const auto at_most = [](float x, float limit) { return x > limit ? limit : x; };
  const auto at_least = [](float x, float limit) { return x < limit ? limit : x; };
  const float limit = activation.limit;
  if constexpr (kFunction == Function::kSilu) {
    return TimesSigmoid(gate, gate) * up;
  } else if constexpr (kFunction == Function::kGeluTanh) {  // (1 + tanh(x)) / 2 is sigmoid(2x).
    return TimesSigmoid(gate, gate * (1.5957691F + 0.07135482F * gate * gate)) * up;
  } else if constexpr (kFunction == Function::kGeluErf) {
    return 0.5F * gate * (1.0F + erff(0.70710678F * gate)) * up;
  } else if constexpr (kFunction == Function::kRelu) {
    return at_least(gate, 0) * up;
  } else if constexpr (kFunction == Function::kReluSquared) {
    return at_least(gate, 0) * gate * up;
  } else if constexpr (kFunction == Function::kSigmoid) {
    return TimesSigmoid(up, gate);
  } else if constexpr (kFunction == Function::kTanh) {
    return tanhf(gate) * up;
  } else if constexpr (kFunction == Function::kClampedSilu) {
    const float g = at_most(gate, limit);
    return TimesSigmoid(g, activation.alpha * g) *
           (at_least(at_most(up, limit), -limit) + activation.up_offset);
  } else if constexpr (kFunction == Function::kCappedSilu) {
    return at_most(TimesSigmoid(gate, gate), limit) * at_least(at_most(up, limit), -limit);
  } else {
    const float u = activation.up_limit > 0 ? SoftCap(up, activation.up_limit) : up;
    return TimesSigmoid(SoftCap(gate, limit), gate) * u;
  }
}

// Calls `visit` with `function` as a compile-time constant, so that a loop can go inside the
// branch.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <int kFirst = 0, typename Visitor>
EXPERTD_HOST_DEVICE void WithFunction(Function function, const Visitor& visit) {
  constexpr auto kFunction = static_cast<Function>(kFirst);
  if constexpr (kFunction != kLastFunction) {
    if (function != kFunction) return WithFunction<kFirst + 1>(function, visit);
  }
  visit(std::integral_constant<Function, kFunction>());
}

}  // namespace expertd
