// Stands in for csrc/math/gpu_instructions.h, with the errors that the PTX manual allows.
#pragma once

#include <bit>
#include <cfloat>
#include <cmath>

#include "core/dtype.h"

namespace mxops {

template <class V>
concept OnGpu = std::is_same_v<V, float>;

struct GpuInstructions {
  // Up to 2 units in the last place from the exact value, by an amount that depends on x alone.
  static float exp2(float x) {
    const double exact = std::exp2(double(x));
    if (exact < FLT_MIN) return 0;
    if (!std::isfinite(exact) || x == std::floor(x)) return exact;
    const uint32_t hash = std::bit_cast<uint32_t>(x) * 2654435761u;
    const double units = 3.0 * hash / UINT32_MAX - 1.5;  // rounding adds the last half
    return exact + std::ldexp(units, std::ilogb(exact) - (FLT_MANT_DIG - 1));
  }

  // Rounded towards 0.
  static float reciprocal(float x) {
    const float nearest = 1 / x;
    return double{nearest} * x > 1 ? std::nextafter(nearest, 0.f) : nearest;
  }

  static float product_rounded_up(float a, float b) {
    return a * b < double{a} * b ? std::nextafter(a * b, INFINITY) : a * b;
  }

  static void count_or_add(float a, float b, int32_t& count, float& sum, float term) {
    a == b ? void(++count) : void(sum += term);
  }

  static float saturate(float x) { return x > 0 ? std::fmin(x, 1) : 0; }
  static float max_or_nan(float a, float b) { return (a > b) | (a != a) ? a : b; }
};

}  // namespace mxops
