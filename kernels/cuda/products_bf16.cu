#include "kernels/cuda/plain_format.cuh"
#include "kernels/cuda/products.cuh"

namespace expertd::gpu {

void LaunchBf16Products(const Pass& pass, const ProductList& list, Chain& chain) {
  LaunchProducts<PlainFormat<__nv_bfloat16>>(pass, list, chain);
}

}  // namespace expertd::gpu
