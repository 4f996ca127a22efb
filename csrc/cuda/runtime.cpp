#include "cuda/runtime.h"

#include "binding/tensor.h"

namespace mxops {

int current_device() {
  int device;
  check_cuda(cudaGetDevice(&device));
  return device;
}

cudaStream_t current_stream() {
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(current_device(), &stream));
  return static_cast<cudaStream_t>(stream);
}

void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next library to check would report it again
  throw std::runtime_error(std::string("torch_mxops: CUDA error: ") + cudaGetErrorString(status));
}

std::shared_ptr<void> device_scratch(size_t bytes) {
  const int64_t size[] = {int64_t(bytes)}, stride[] = {1};
  const Tensor scratch =
      allocate({aoti_torch_device_type_cuda(), current_device()}, ScalarType::Byte, size, stride);
  return {scratch.mutable_data_ptr(), [scratch](void*) {}};
}

bool has_kernel_image();  // in probe.cu

namespace {

bool cuda_kernels_run_on(int64_t device) {
  const DeviceScope scope(Device{aoti_torch_device_type_cuda(), int32_t(device)});
  return has_kernel_image();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_mxops, library) {
  library.def("cuda_kernels_run_on(int device) -> bool");
}

STABLE_TORCH_LIBRARY_IMPL(torch_mxops, CompositeExplicitAutograd, library) {
  library.impl("cuda_kernels_run_on", TORCH_BOX(&cuda_kernels_run_on));
}

}  // namespace mxops
