// Clusters: CTAs that run together, and can address each other's shared memory.
#pragma once

#include <cuda/ptx>

namespace expertd::gpu {

__device__ inline int ClusterRank() { return static_cast<int>(__clusterRelativeBlockRank()); }

// The same place in the shared memory of CTA `rank`.
template <typename Element>
__device__ Element* InCta(int rank, Element* shared) {
  return static_cast<Element*>(__cluster_map_shared_rank(shared, rank));
}

// By every thread of the cluster.
__device__ inline void SyncCluster() {
  cuda::ptx::barrier_cluster_arrive();
  cuda::ptx::barrier_cluster_wait();
}

}  // namespace expertd::gpu
