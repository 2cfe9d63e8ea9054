#include "kernels/cuda/experts.cuh"
#include "kernels/cuda/plain_format.cuh"

namespace expertd::gpu {

cudaError_t LaunchBf16Experts(const Pass& pass, int sm_count, cudaStream_t stream) {
  return LaunchExperts<PlainFormat<__nv_bfloat16>>(pass, sm_count, stream);
}

}  // namespace expertd::gpu
