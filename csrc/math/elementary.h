// Branch-free exp2 and log1p. Both keep NaN, and exp2(0) is exactly 1.
#pragma once

#include "math/lanes.h"

namespace mxops {

inline constexpr double kLn2 = 0.693147180559945309417;
inline constexpr double kLog2e = 1.442695040888963407360;

template <class A>
inline constexpr int kFractionBits = std::numeric_limits<A>::digits - 1;
template <class A>
inline constexpr int kExponentBias = std::numeric_limits<A>::max_exponent - 1;

template <int k>
inline constexpr double kExp2Taylor = kExp2Taylor<k - 1> * kLn2 / k;
template <>
inline constexpr double kExp2Taylor<0> = 1;

template <int k, int degree, class V>
MX_INLINE V exp2_taylor_from(V f) {
  const V coefficient = splat<V>(kExp2Taylor<k>);
  if constexpr (k == degree) {
    return coefficient;
  } else {
    return fused_multiply_add(exp2_taylor_from<k + 1, degree>(f), f, coefficient);
  }
}

// (2^f - 1) / f for |f| <= 1/2, to full relative precision.
template <class V>
MX_INLINE V exp2_slope(V f) {
  return exp2_taylor_from<1, sizeof(ScalarOf<V>) == 8 ? 13 : 7>(f);
}

// The same, only good enough for 1 + f * slope. For float, that is minimax in relative
// error: 9.2e-8.
template <class V>
MX_INLINE V exp2_rough_slope(V f) {
  if constexpr (sizeof(ScalarOf<V>) == 8) {
    return exp2_slope(f);
  } else {
    V p = fused_multiply_add(splat<V>(0.0013264727f), f, splat<V>(0.009671513f));
    p = fused_multiply_add(p, f, splat<V>(0.055507336f));
    p = fused_multiply_add(p, f, splat<V>(0.24022242f));
    return fused_multiply_add(p, f, splat<V>(0.693147f));
  }
}

// z * scale + lift, as a whole power of two and a fraction in [-1/2, 1/2].
// The sum must be at least -kExponentBias, where the power becomes 0.
template <int lift, class V>
struct Exp2Parts {
  V power, fraction;

  MX_INLINE Exp2Parts(V z, V scale) {
    using A = ScalarOf<V>;
    // Adding this rounds to an integer and leaves the biased exponent in the low bits.
    const V rounder = splat<V>(A(1.5) * kTwoTo<A, kFractionBits<A>> + kExponentBias<A> + lift);
    const V rounded = fused_multiply_add(z, scale, rounder);
    fraction = fused_multiply_add(z, scale, rounder - rounded);
    power = bits_as<V>(bits_as<IntOf<V>>(rounded) << kFractionBits<A>);
  }

  MX_INLINE V value() const {
    return fused_multiply_add(exp2_rough_slope(fraction), fraction * power, power);
  }
};

// 1/(2k+1) + s2/(2k+3) + ...
template <int k, int terms, class V>
MX_INLINE V atanh_series_from(V s2) {
  const V coefficient = splat<V>(1.0 / (2 * k + 1));
  if constexpr (k == terms) {
    return coefficient;
  } else {
    return fused_multiply_add(atanh_series_from<k + 1, terms>(s2), s2, coefficient);
  }
}

// log(1 + r) for finite r > -1/2. NaN for r = -1.
template <class V>
MX_INLINE V log_one_plus(V r) {
  using A = ScalarOf<V>;
  using I = IntOf<V>;
  const V u = r + A(1);
  const V lost = (r - (u - A(1))) / u;
  // u = 2^k * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
  const I k = (bits_as<I>(u) - bits_as<I>(splat<V>(0.70710678118654752))) >> kFractionBits<A>;
  const V f = bits_as<V>(bits_as<I>(u) - (k << kFractionBits<A>)) - A(1);
  const V whole = splat<V>(A(1.5) * kTwoTo<A, kFractionBits<A>>);
  const V exponent = bits_as<V>(bits_as<I>(whole) + k) - whole;
  // log(1 + f) = 2 atanh(s), and 2s = f - s * f.
  const V s = f / (f + A(2)), s2 = s * s;
  const V series = s2 * atanh_series_from<1, sizeof(A) == 8 ? 10 : 4>(s2);
  const V log_fraction = f + fused_multiply_add(s, series + series - f, lost);
  return fused_multiply_add(exponent, splat<V>(kLn2), log_fraction);
}

}  // namespace mxops
