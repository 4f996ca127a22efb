#include "binding/call.h"
#include "ops/extreme.h"
#include "ops/product.h"
#include "ops/sum.h"

namespace mxops {
namespace {

template <bool kWithIndex>
void run_extreme(Call& call, bool is_min) {
  const auto launch = [&]<class A>(A) { call.run(Extreme<A, kWithIndex>::of(is_min)); };
  const bool wide =
      size_of(call.input.dtype) == 8 || (kWithIndex && call.row_size > kLongestNarrowRow);
  if (is_floating(call.input.dtype)) return with_float_type(wide, launch);
  wide ? launch(int64_t{}) : launch(int32_t{});
}

Tensor extreme(const Tensor& x, int64_t dims, bool keepdim, bool is_min, int64_t /*ties*/,
               std::optional<ScalarType> dtype, const OptionalTensor& initial) {
  Call call(TensorView(x), dims);
  const ScalarType type = dtype.value_or(call.input.type);
  MX_REQUIRE(is_floating(dtype_of(type)) == is_floating(call.input.dtype),
             "dtype must be of the input's kind");
  if (initial) {
    const TensorView view(*initial);
    MX_REQUIRE(view.type == call.input.type, "initial must have the input's dtype");
    call.bind_rows(kRowValue, view);
  }
  Tensor result = call.new_rows(kRowResult, type, keepdim);
  run_extreme<false>(call, is_min);
  return result;
}

Tensor arg_extreme(const Tensor& x, int64_t dims, bool keepdim, bool is_min) {
  Call call(TensorView(x), dims);
  MX_REQUIRE(call.row_size > 0, "an empty axis has no extreme");
  call.number_positions();
  Tensor result = call.new_rows(kRowResult, ScalarType::Long, keepdim);
  run_extreme<true>(call, is_min);
  return result;
}

Tensor extreme_backward(const Tensor& gradient, const Tensor& x, const Tensor& y, int64_t dims,
                        int64_t ties, const OptionalTensor& initial) {
  Call call(TensorView(x), dims);
  require_floating(call.input.dtype);
  MX_REQUIRE(ties >= 0 && Ties(ties) <= Ties::kFirst, "unknown rule for ties");
  call.bind_rows(kStats, TensorView(y));
  call.bind_rows(kRowSecond, TensorView(gradient));
  if (initial) call.bind_rows(kRowValue, TensorView(*initial));
  if (Ties(ties) == Ties::kFirst) call.number_positions();
  Tensor result = call.new_output(call.input.type);
  const bool wide =
      call.has_double() || (Ties(ties) == Ties::kFirst && call.row_size > kLongestNarrowRow);
  with_float_type(wide, [&]<class A>(A) { call.run(ExtremeGrad<A>{{}, Ties(ties)}); });
  return result;
}

Tensor sum(const Tensor& x, int64_t dims, bool keepdim, int64_t kind_number,
           std::optional<ScalarType> dtype) {
  Call call(TensorView(x), dims);
  const SumKind kind = SumKind(kind_number);
  const ScalarType type = dtype.value_or(call.input.type);
  const bool from_integers = !is_floating(call.input.dtype),
             to_integers = !is_floating(dtype_of(type));
  MX_REQUIRE(!to_integers || (from_integers && kind == SumKind::kSum),
             "a floating dtype is needed");
  Tensor result = call.new_rows(kRowResult, type, keepdim);
  if (to_integers) {
    call.run(IntSum{});
    return result;
  }
  with_float_type(call.has_double() || from_integers, [&]<class A>(A) {
    const bool coarse =
        size_of(call.input.dtype) == 2 && size_of(dtype_of(type)) == 2 && !from_integers;
    const int folds = coarse ? kWithin16Bits : kWithin2Eps;
    // The root halves the error, which pays for rounding the squares and for one more group.
    if (kind == SumKind::kNorm2) return call.run(Sum<A, SumKind::kNorm2>::of(folds + 1));
    if (kind == SumKind::kNorm1) return call.run(Sum<A, SumKind::kNorm1>::of(folds));
    if (kind == SumKind::kNanSum) return call.run(Sum<A, SumKind::kNanSum>::of(folds));
    call.run(Sum<A, SumKind::kSum>::of(folds, kind == SumKind::kMean ? call.row_size : 1));
  });
  return result;
}

Tensor norm_backward(const Tensor& gradient, const Tensor& x, int64_t dims, int64_t order) {
  Call call(TensorView(x), dims);
  require_floating(call.input.dtype);
  call.bind_rows(kRowValue, TensorView(gradient));
  Tensor result = call.new_output(call.input.type);
  with_float_type(call.has_double(),
                  [&]<class A>(A) { call.run(NormGrad<A>{{{}, kWithin8Eps}, int(order)}); });
  return result;
}

Tensor product(const Tensor& x, int64_t dims, bool keepdim, bool skips_nan,
               std::optional<ScalarType> dtype) {
  Call call(TensorView(x), dims, 1);
  require_floating(call.input.dtype);
  Tensor result = call.new_rows(kRowResult, dtype.value_or(call.input.type), keepdim);
  call.run(Product<false>::of(skips_nan));
  return result;
}

Tensor product_backward(const Tensor& gradient, const Tensor& x, int64_t dims, bool skips_nan) {
  Call call(TensorView(x), dims, 1);
  require_floating(call.input.dtype);
  call.bind_rows(kRowValue, TensorView(gradient));
  Tensor result = call.new_output(call.input.type);
  call.run(Product<true>::of(skips_nan));
  return result;
}

}  // namespace

MX_REGISTER_KERNELS(library) {
  library.impl("extreme", TORCH_BOX(&extreme));
  library.impl("arg_extreme", TORCH_BOX(&arg_extreme));
  library.impl("extreme_backward", TORCH_BOX(&extreme_backward));
  library.impl("sum", TORCH_BOX(&sum));
  library.impl("norm_backward", TORCH_BOX(&norm_backward));
  library.impl("product", TORCH_BOX(&product));
  library.impl("product_backward", TORCH_BOX(&product_backward));
}

}  // namespace mxops
