#include "kernels/cuda/plain_format.cuh"
#include "kernels/cuda/products.cuh"

namespace expertd::gpu {

void LaunchF16Products(const Pass& pass, const ProductList& list, Chain& chain) {
  LaunchProducts<PlainFormat<__half>>(pass, list, chain);
}

}  // namespace expertd::gpu
