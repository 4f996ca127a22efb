#include <cuda_runtime.h>

namespace mxops {

__global__ void probe() {}

// Whether this library was compiled for the current GPU.
bool has_kernel_image() {
  cudaFuncAttributes attributes;
  if (cudaFuncGetAttributes(&attributes, probe) == cudaSuccess) return true;
  cudaGetLastError();
  return false;
}

}  // namespace mxops
