// Stands in for cuBLAS, with its documented argument checks, under csrc/cuda/gemm.cpp.
#pragma once

#include <algorithm>

#include "core/dtype.h"

enum cublasStatus_t { CUBLAS_STATUS_SUCCESS, CUBLAS_STATUS_INVALID_VALUE };
enum cublasOperation_t { CUBLAS_OP_N, CUBLAS_OP_T };
enum cublasMath_t { CUBLAS_DEFAULT_MATH, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION };
enum cublasPointerMode_t { CUBLAS_POINTER_MODE_HOST, CUBLAS_POINTER_MODE_DEVICE };
enum cudaDataType_t { CUDA_R_16F, CUDA_R_16BF, CUDA_R_32F };  // in the order of mxops::DType
enum { CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT };

struct cublasContext {
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
  cublasPointerMode_t pointers = CUBLAS_POINTER_MODE_DEVICE;
  void* workspace = nullptr;

  bool operator==(const cublasContext&) const = default;
};
using cudaStream_t = void*;
using cublasHandle_t = cublasContext*;

// Fails if the last user left anything changed.
inline int torch_get_current_cuda_blas_handle(void** handle) {
  thread_local cublasContext context;
  *handle = &context;
  return context != cublasContext{};
}

inline const char* cublasGetStatusString(cublasStatus_t) { return "invalid value"; }
inline cublasStatus_t cublasGetMathMode(cublasHandle_t h, cublasMath_t* mode) {
  return *mode = h->math, CUBLAS_STATUS_SUCCESS;
}
inline cublasStatus_t cublasSetMathMode(cublasHandle_t h, cublasMath_t mode) {
  return h->math = mode, CUBLAS_STATUS_SUCCESS;
}
inline cublasStatus_t cublasGetPointerMode(cublasHandle_t h, cublasPointerMode_t* mode) {
  return *mode = h->pointers, CUBLAS_STATUS_SUCCESS;
}
inline cublasStatus_t cublasSetPointerMode(cublasHandle_t h, cublasPointerMode_t mode) {
  return h->pointers = mode, CUBLAS_STATUS_SUCCESS;
}

inline cublasStatus_t cublasSetWorkspace(cublasHandle_t h, void* workspace, size_t) {
  return h->workspace = workspace, CUBLAS_STATUS_SUCCESS;
}
inline cublasStatus_t cublasGetStream(cublasHandle_t, cudaStream_t* stream) {
  return *stream = nullptr, CUBLAS_STATUS_SUCCESS;
}
inline cublasStatus_t cublasSetStream(cublasHandle_t h, cudaStream_t) {
  return h->workspace = nullptr, CUBLAS_STATUS_SUCCESS;
}

inline cublasStatus_t cublasGemmStridedBatchedEx_64(
    cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int64_t m, int64_t n,
    int64_t k, const float* alpha, const void* a, cudaDataType_t a_type, int64_t lda,
    int64_t a_stride, const void* b, cudaDataType_t b_type, int64_t ldb, int64_t b_stride,
    const float* beta, void* c, cudaDataType_t c_type, int64_t ldc, int64_t c_stride, int64_t batch,
    int, int) {
  using mxops::DType, mxops::read_as;
  if (lda < (op_a ? k : m) || ldb < (op_b ? n : k) || ldc < m || a_type != b_type ||
      (c_type != a_type && c_type != CUDA_R_32F) || handle->math == CUBLAS_DEFAULT_MATH ||
      handle->pointers != CUBLAS_POINTER_MODE_HOST || !handle->workspace) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  for (int64_t at = 0; at < batch * n * m; ++at) {
    const int64_t item = at / m / n, j = at / m % n, i = at % m,
                  target = item * c_stride + j * ldc + i;
    double sum = 0;
    for (int64_t p = 0; p < k; ++p) {
      sum +=
          read_as<double>(a, DType(a_type), item * a_stride + (op_a ? i * lda + p : p * lda + i)) *
          read_as<double>(b, DType(b_type), item * b_stride + (op_b ? p * ldb + j : j * ldb + p));
    }
    mxops::write_as(c, DType(c_type), target,
                    *alpha * sum + (*beta ? *beta * read_as<double>(c, DType(c_type), target) : 0));
  }
  return CUBLAS_STATUS_SUCCESS;
}

inline cublasStatus_t cublasGemmEx_64(cublasHandle_t handle, cublasOperation_t op_a,
                                      cublasOperation_t op_b, int64_t m, int64_t n, int64_t k,
                                      const float* alpha, const void* a, cudaDataType_t a_type,
                                      int64_t lda, const void* b, cudaDataType_t b_type,
                                      int64_t ldb, const float* beta, void* c,
                                      cudaDataType_t c_type, int64_t ldc, int compute,
                                      int algorithm) {
  return cublasGemmStridedBatchedEx_64(handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, 0, b,
                                       b_type, ldb, 0, beta, c, c_type, ldc, 0, 1, compute,
                                       algorithm);
}
