// Everything that only a GPU can do. tests/cuda_on_host has a stand-in for this one file, so the
// rest of this folder also runs on the host.
#pragma once

#include <cooperative_groups.h>
#include <cuda_runtime.h>

#include <map>

#include "cuda/runtime.h"
#include "math/lanes.h"

#define MX_DEVICE __device__ __forceinline__

namespace mxops {

MX_DEVICE int thread_index() { return threadIdx.x; }
MX_DEVICE void sync_block() { __syncthreads(); }
MX_DEVICE bool any_in_block(bool holds) { return __syncthreads_or(holds); }
MX_DEVICE bool any_in_warp(bool holds) { return __any_sync(~0u, holds); }

template <class T>
MX_DEVICE T shuffle_xor(const T& value, int lane_bits) {
  struct Words {
    uint32_t word[sizeof(T) / 4];
  };
  Words words = bits_as<Words>(value);
  MX_UNROLL for (uint32_t& word : words.word) word = __shfl_xor_sync(~0u, word, lane_bits);
  return bits_as<T>(words);
}

// No plan has clusters below sm_90.
MX_DEVICE void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  cooperative_groups::this_cluster().sync();
#endif
}

template <class T>
MX_DEVICE const T* in_cluster_block(const T* shared, int rank) {
#if __CUDA_ARCH__ >= 900
  return cooperative_groups::this_cluster().map_shared_rank(const_cast<T*>(shared), rank);
#else
  return shared;
#endif
}

template <class Body>
__global__ void __launch_bounds__(Body::kThreadsToFit, 1)
    kernel(const __grid_constant__ Body body, int64_t first_block) {
  extern __shared__ __align__(16) char shared[];
  body(first_block + blockIdx.x, shared);
}

struct LaunchConfig {
  cudaLaunchConfig_t config{};
  cudaLaunchAttribute cluster_shape{};

  LaunchConfig(unsigned blocks, int threads, int cluster, size_t shared_bytes) {
    cluster_shape.id = cudaLaunchAttributeClusterDimension;
    cluster_shape.val.clusterDim = {unsigned(cluster), 1, 1};
    config = {dim3(blocks),     dim3(threads),  shared_bytes,
              current_stream(), &cluster_shape, cluster > 1};
  }
};

template <class Body>
int query_largest_cluster(int threads, size_t shared_bytes) {
  cudaFuncAttributes compiled;
  check_cuda(cudaFuncGetAttributes(&compiled, kernel<Body>));
  if (compiled.ptxVersion < 90) return 1;
  check_cuda(cudaFuncSetAttribute(kernel<Body>, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  const LaunchConfig probe(16, threads, 1, shared_bytes);
  int blocks = 1;
  check_cuda(cudaOccupancyMaxPotentialClusterSize(&blocks, kernel<Body>, &probe.config));
  return blocks;
}

// The most blocks that can form a cluster, or 1 if this GPU or this build has none. Each kernel
// always asks with the same arguments.
template <class Body>
int largest_cluster(int threads, size_t shared_bytes) {
  thread_local std::map<int, int> by_device;
  int& blocks = by_device[current_device()];
  if (blocks == 0) blocks = query_largest_cluster<Body>(threads, shared_bytes);
  return blocks;
}

inline constexpr int64_t kMaxGridBlocks = 1 << 30;

template <class Body>
void launch_grid(const Body& body, int64_t first_block, int blocks, int threads, int cluster,
                 size_t shared_bytes) {
  const LaunchConfig launch(blocks, threads, cluster, shared_bytes);
  check_cuda(cudaLaunchKernelEx(&launch.config, kernel<Body>, body, first_block));
}

}  // namespace mxops
