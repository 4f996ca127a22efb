#include "binding/tensor.h"
#include "core/gemm.h"

namespace mxops {
namespace {

MatrixBatch broadcast(const TensorView& view, int64_t batch, int64_t rows, int64_t columns) {
  const int rank = view.rank();
  return {view.data, view.dtype, view.broadcast_stride(rank - 3, batch),
          view.broadcast_stride(rank - 2, rows), view.broadcast_stride(rank - 1, columns)};
}

bool sums_in_float(DType dtype) { return dtype <= DType::kFloat; }

Tensor addressable(const Tensor& matrices) {
  if (!kGemmIsBlas) return matrices;
  const int64_t rows = matrices.size(-2), columns = matrices.size(-1);
  const int64_t down = matrices.stride(-2), over = matrices.stride(-1);
  const bool by_rows = (columns == 1 || over == 1) && (rows == 1 || down >= columns);
  const bool by_columns = (rows == 1 || down == 1) && (columns == 1 || over >= rows);
  if (by_rows || by_columns) return matrices;
  const TensorView view(matrices);
  Tensor dense = allocate(view.device, view.type, view.size);
  torch::stable::copy_(dense, matrices);
  return dense;
}

// Two matrices, or two batches of them. The flags swap the last two axes.
Tensor matmul(const Tensor& left, const Tensor& right, bool transpose_a, bool transpose_b,
              const OptionalTensor& bias, std::optional<ScalarType> dtype) {
  const int rank = left.dim();
  MX_REQUIRE((rank == 2 || rank == 3) && right.dim() == rank,
             "the operands must both have 2 or 3 dims");
  const Tensor a_tensor = addressable(left), b_tensor = addressable(right);
  const TensorView a(a_tensor), b(b_tensor);
  const DeviceScope scope(a.device);
  const ScalarType type = dtype.value_or(a.type);
  MX_REQUIRE(a.device == b.device, "the tensors must be on one device");
  MX_REQUIRE(sums_in_float(a.dtype) && sums_in_float(b.dtype) && sums_in_float(dtype_of(type)),
             "the dtypes must be float16, bfloat16 or float32");

  const int64_t batch = rank == 3 ? a.size[0] : 1;
  const int64_t m = a.size[rank - 2 + transpose_a], k = a.size[rank - 1 - transpose_a];
  const int64_t n = b.size[rank - 1 - transpose_b];
  MX_REQUIRE(b.size[rank - 2 + transpose_b] == k && (rank == 2 || b.size[0] == batch),
             "the operands' sizes do not match");
  Gemm gemm{batch, m, n, k};
  gemm.a = transpose_a ? broadcast(a, batch, k, m).transposed() : broadcast(a, batch, m, k);
  gemm.b = transpose_b ? broadcast(b, batch, n, k).transposed() : broadcast(b, batch, k, n);
  if (bias) {
    const TensorView view(*bias);
    MX_REQUIRE(view.device == a.device && view.rank() <= rank && is_floating(view.dtype),
               "bias must be a float tensor on the operands' device that broadcasts to the result");
    gemm.bias = broadcast(view, batch, m, n);
  }

  const int64_t size[] = {batch, m, n};
  Tensor result = allocate(a.device, type, Shape(size).last(rank));
  gemm.out = {result.mutable_data_ptr(), dtype_of(type), m * n, n, 1};
  if (result.numel() == 0) return result;
  if (kGemmIsBlas && bias) torch::stable::copy_(result, *bias);
  if (kGemmIsBlas && !bias && k == 0) torch::stable::zero_(result);
  run_gemm(gemm);
  return result;
}

}  // namespace

MX_REGISTER_KERNELS(library) { library.impl("matmul", TORCH_BOX(&matmul)); }

}  // namespace mxops
