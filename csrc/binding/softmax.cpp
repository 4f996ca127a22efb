#include "binding/logits.h"
#include "ops/softmax.h"
#include "ops/softmax_grad.h"

namespace mxops {
namespace {

// Mirrored in torch_mxops/_ops/softmax.py.
enum Kind : int64_t { kSoftmax, kLogSoftmax, kSoftmin };

constexpr double kMinusInfinity = -kInfinity<double>;

int sign_of(int64_t kind) { return kind == kSoftmin ? -1 : 1; }

Tensor softmax(const Tensor& x, int64_t dim, int64_t kind, std::optional<ScalarType> dtype,
               double temperature, const OptionalTensor& temperatures, const OptionalTensor& length,
               const OptionalTensor& mask) {
  const LogitOptions options{temperature, temperatures, length, mask};
  Call call(TensorView(x), Call::one_axis(dim), kMinusInfinity * sign_of(kind));
  options.bind_to(call);
  const ScalarType type = dtype.value_or(call.input.type);
  require_floating(dtype_of(type));
  Tensor y = call.new_output(type, kind == kLogSoftmax ? kMinusInfinity : 0);
  if (call.row_size == 0) return y;
  with_float_type(options.needs_double(call), [&]<class A>(A) {
    const auto scaling = Temperature<A>::of(temperature, sign_of(kind));
    const int folds = size_of(dtype_of(type)) == 2 ? kWithin16Bits : kWithin8Eps;
    kind == kLogSoftmax ? call.run(Softmax<A, true>{{}, scaling, folds})
                        : call.run(Softmax<A, false>{{}, scaling, folds});
  });
  return y;
}

void run_gradient(Call& call, int64_t kind, double temperature, bool from_input, bool wide) {
  with_float_type(wide, [&]<class A>(A) {
    const auto scaling = Temperature<A>::of(temperature, sign_of(kind));
    if (kind == kLogSoftmax) return call.run(SoftmaxGrad<A, true, true>{{}, scaling});
    if (from_input) return call.run(SoftmaxGrad<A, false, true>{{}, scaling});
    call.run(SoftmaxGrad<A, false, false>{{}, scaling});
  });
}

Tensor softmax_backward(const Tensor& gradient, const Tensor& y, int64_t dim, int64_t kind,
                        std::optional<ScalarType> dtype, double temperature,
                        const OptionalTensor& temperatures, const OptionalTensor& length,
                        const OptionalTensor& mask) {
  const LogitOptions options{temperature, temperatures, length, mask};
  Call call(TensorView(y), Call::one_axis(dim), kind == kLogSoftmax ? kMinusInfinity : 0);
  options.bind_to(call);
  call.bind(kSecond, TensorView(gradient));
  Tensor result = call.new_output(dtype.value_or(call.input.type));
  if (call.row_size > 0) run_gradient(call, kind, temperature, false, options.needs_double(call));
  return result;
}

std::tuple<Tensor, Tensor> softmax_backward_from_input(
    const Tensor& gradient, const Tensor& x, int64_t dim, int64_t kind,
    bool wants_temperature_gradient, double temperature, const OptionalTensor& temperatures,
    const OptionalTensor& length, const OptionalTensor& mask) {
  const LogitOptions options{temperature, temperatures, length, mask};
  Call call(TensorView(x), Call::one_axis(dim), kMinusInfinity * sign_of(kind));
  options.bind_to(call);
  const bool wide = options.needs_double(call);
  const Tensor tops = call.new_rows(kStats, float_type(wide));
  with_float_type(wide, [&]<class A>(A) { call.run(RowTop<A>{{}, A(sign_of(kind))}); });

  call.bind(kSecond, TensorView(gradient));
  Tensor result = call.new_output(call.input.type);
  Tensor per_row = wants_temperature_gradient ? call.new_rows(kRowResult, float_type(wide))
                                              : call.new_placeholder(float_type(wide));
  run_gradient(call, kind, temperature, true, wide);
  return {result, per_row};
}

}  // namespace

MX_REGISTER_KERNELS(library) {
  library.impl("softmax", TORCH_BOX(&softmax));
  library.impl("softmax_backward", TORCH_BOX(&softmax_backward));
  library.impl("softmax_backward_from_input", TORCH_BOX(&softmax_backward_from_input));
}

}  // namespace mxops
