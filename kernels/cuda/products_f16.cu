#include "kernels/cuda/plain_format.cuh"
#include "kernels/cuda/products.cuh"

namespace expertd::gpu {

void LaunchF16Products(const ProductList& list, Chain& chain) {
  LaunchProducts<PlainFormat<__half>>(list, chain);
}

}  // namespace expertd::gpu
