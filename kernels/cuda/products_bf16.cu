#include "kernels/cuda/plain_format.cuh"
#include "kernels/cuda/products.cuh"

namespace expertd::gpu {

void LaunchBf16Products(const ProductList& list, Chain& chain) {
  LaunchProducts<PlainFormat<__nv_bfloat16>>(list, chain);
}

}  // namespace expertd::gpu
