// Stands in for csrc/cuda/primitives.h, so that the real kernels run on the host.
#pragma once

#include <algorithm>
#include <functional>

#include "cuda/runtime.h"
#include "math/lanes.h"

#define MX_DEVICE inline

namespace mxops {

int thread_index();
void sync_block();
void sync_cluster();
bool any_in_block(bool holds);
bool any_in_warp(bool holds);
void exchange_in_warp(void* value, size_t bytes, int lane_bits);
const void* map_to_block(const void* shared, int rank);
void run_grid(int blocks, int threads, int cluster, size_t shared_bytes,
              const std::function<void(int, char*)>& body);

int emulated_cluster_limit();

template <class T>
T shuffle_xor(T value, int lane_bits) {
  exchange_in_warp(&value, sizeof value, lane_bits);
  return value;
}

template <class T>
const T* in_cluster_block(const T* shared, int rank) {
  return static_cast<const T*>(map_to_block(shared, rank));
}

template <class Body>
int largest_cluster(int, size_t) {
  return emulated_cluster_limit();
}

// Small, so that the tests need several launches.
inline constexpr int64_t kMaxGridBlocks = 32;

template <class Body>
void launch_grid(const Body& body, int64_t first_block, int blocks, int threads, int cluster,
                 size_t shared_bytes) {
  if (threads > Body::kThreadsToFit)
    throw std::logic_error("more threads than the launch bounds allow");
  run_grid(blocks, threads, cluster, shared_bytes,
           [&](int block, char* shared) { body(first_block + block, shared); });
}

}  // namespace mxops
