// The options that the softmax family and the per-token functions share.
#pragma once

#include "binding/call.h"

namespace mxops {

struct LogitOptions {
  double temperature;
  const OptionalTensor &temperatures, &length, &mask;

  void bind_to(Call& call) const {
    require_floating(call.input.dtype);
    if (temperatures) call.bind_rows(kTemperature, TensorView(*temperatures));
    if (length) {
      const TensorView view(*length);
      MX_REQUIRE(!is_floating(view.dtype), "length must have an integer dtype");
      call.bind_rows(kLength, view);
    }
    if (mask) {
      const TensorView view(*mask);
      MX_REQUIRE(view.type == ScalarType::Bool, "mask must be a bool tensor");
      call.bind(kMask, view);
    }
  }

  // torch_mxops/_ops/token.py has the same rule for fake tensors.
  bool needs_double(const Call& call) const {
    return call.has_double() || call.row_size > kLongestNarrowRow ||
           !(temperature >= 0x1p-60 && temperature <= 0x1p60);
  }
};

}  // namespace mxops
