// The one quantiser of activations. A group of kFp8Group values, already rounded to BF16, shares a
// scale that takes its largest magnitude to E4M3's. Where a row is quantised depends on the batch
// size, so every such place must go through here to give the same bits.
#pragma once

#include "kernels/cuda/common/packet.cuh"
#include "kernels/cuda/common/warp.cuh"
#include "model/formats.h"

namespace expertd::gpu {

class Fp8Quantizer {
 public:
  __device__ explicit Fp8Quantizer(float largest_magnitude) {
    constexpr float kMaxE4m3 = 448;
    constexpr float kMinMagnitude = 1e-10F;  // Keeps a group of zeros finite.
    scale_ = fmaxf(largest_magnitude, kMinMagnitude) * (1.0F / kMaxE4m3);
    // One Newton step rounds it as a division would, which decides the ties among BF16 inputs.
    const float estimate = __fdividef(1, scale_);
    inverse_ = fmaf(fmaf(-scale_, estimate, 1), estimate, estimate);
  }

  // For a group that neighbouring lanes hold, kCount values each. The whole warp must call it.
  template <int kCount>
  __device__ static Fp8Quantizer OfLanes(const Packet<float, kCount>& values) {
    return Fp8Quantizer(MaxOverLanes<kFp8Group / kCount>(LargestMagnitude(values)));
  }

  // A value is its code times this.
  __device__ float scale() const { return scale_; }

  // A value's code, before it is rounded to E4M3.
  __device__ float Rescale(float value) const { return value * inverse_; }

  template <int kCount>
  __device__ Packet<__nv_fp8_e4m3, kCount> Quantize(Packet<float, kCount> values) const {
    for (float& value : values.at) value = Rescale(value);
    return values.template As<__nv_fp8_e4m3>();
  }

 private:
  float scale_;
  float inverse_;
};

}  // namespace expertd::gpu
