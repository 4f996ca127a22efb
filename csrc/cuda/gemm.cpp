// 16-bit matrix products through cuBLAS, summed in float32 from start to finish.
#include "core/gemm.h"

#include "core/stable_abi.h"

#include <cublas_v2.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/runtime.h"

namespace mxops {
namespace {

void check_cublas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("torch_mxops: cuBLAS error: ") +
                           cublasGetStatusString(status));
}

// Borrows torch's handle, which is already on the current stream, and restores its state.
class Handle {
 public:
  Handle() {
    TORCH_ERROR_CODE_CHECK(torch_get_current_cuda_blas_handle(reinterpret_cast<void**>(&handle)));
    check_cublas(cublasGetMathMode(handle, &math_));
    check_cublas(cublasGetPointerMode(handle, &pointers_));
    check_cublas(cublasGetStream(handle, &stream_));
    // Newer torch releases lend the handle with no workspace. cuBLAS would then allocate its own,
    // outside torch's pool and from within a captured graph.
    check_cublas(cublasSetWorkspace(handle, workspace_.get(), kBlasWorkspaceBytes));
    // Otherwise cuBLAS may add split-K partial sums in the output's 16 bits.
    check_cublas(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
    check_cublas(cublasSetPointerMode(handle, CUBLAS_POINTER_MODE_HOST));
  }
  ~Handle() {
    cublasSetStream(handle, stream_);  // which drops the workspace
    cublasSetMathMode(handle, math_);
    cublasSetPointerMode(handle, pointers_);
  }

  cublasHandle_t handle;

 private:
  const std::shared_ptr<void> workspace_ = device_scratch(kBlasWorkspaceBytes);
  cudaStream_t stream_;
  cublasMath_t math_;
  cublasPointerMode_t pointers_;
};

cudaDataType_t data_type(DType dtype) {
  return dtype == DType::kHalf ? CUDA_R_16F : dtype == DType::kBFloat16 ? CUDA_R_16BF : CUDA_R_32F;
}

// How cuBLAS, which is column-major, addresses a matrix.
struct ColumnMajor {
  cublasOperation_t operation;
  int64_t leading;

  ColumnMajor(const MatrixBatch& matrix, int64_t rows, int64_t columns) {
    const bool as_is =
        (rows == 1 || matrix.row_stride == 1) && (columns == 1 || matrix.column_stride >= rows);
    operation = as_is ? CUBLAS_OP_N : CUBLAS_OP_T;
    leading = as_is ? std::max(matrix.column_stride, rows) : std::max(matrix.row_stride, columns);
  }
};

}  // namespace

const bool kGemmIsBlas = true;

void run_gemm(const Gemm& row_major) {
  if (row_major.a.dtype != row_major.b.dtype ||
      (row_major.out.dtype != row_major.a.dtype && row_major.out.dtype != DType::kFloat)) {
    throw std::invalid_argument(
        "torch_mxops: cuBLAS needs operands of one dtype, and a result of that dtype or float32");
  }
  if (row_major.k == 0) return;
  const Gemm g = row_major.transposed();
  const ColumnMajor a(g.a, g.m, g.k), b(g.b, g.k, g.n);
  const float alpha = 1, beta = g.bias.data ? 1 : 0;
  const cudaDataType_t in = data_type(g.a.dtype), out = data_type(g.out.dtype);
  const Handle borrowed;
  if (g.batch == 1) {
    check_cublas(cublasGemmEx_64(borrowed.handle, a.operation, b.operation, g.m, g.n, g.k, &alpha,
                                 g.a.data, in, a.leading, g.b.data, in, b.leading, &beta,
                                 g.out.data, out, g.m, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  } else {
    check_cublas(cublasGemmStridedBatchedEx_64(
        borrowed.handle, a.operation, b.operation, g.m, g.n, g.k, &alpha, g.a.data, in, a.leading,
        g.a.batch_stride, g.b.data, in, b.leading, g.b.batch_stride, &beta, g.out.data, out, g.m,
        g.out.batch_stride, g.batch, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
  }
}

}  // namespace mxops
