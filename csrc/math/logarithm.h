// Branch-free logarithms.
#pragma once

#include "math/lanes.h"

namespace mxops {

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

// A small integer as a float. Not every processor can convert a vector of 64-bit ones.
template <class V>
MX_INLINE V exactly_as(IntOf<V> k) {
  using A = ScalarOf<V>;
  if constexpr (sizeof(A) == 4) return float_of<V>(k);
  const V whole = splat<V>(A(1.5) * kTwoTo<A, kFractionBits<A>>);
  return bits_as<V>(bits_as<IntOf<V>>(whole) + k) - whole;
}

// log(u) + lost, for a finite, positive and normal u, and a `lost` of about eps or less.
template <class V>
MX_INLINE V logarithm(V u, V lost) {
  using A = ScalarOf<V>;
  using I = IntOf<V>;
  // u = 2^k * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
  const I k = (bits_as<I>(u) - bits_as<I>(splat<V>(0.70710678118654752))) >> kFractionBits<A>;
  const V f = bits_as<V>(bits_as<I>(u) - (k << kFractionBits<A>)) - A(1);
  // log(1 + f) = 2 atanh(s), and 2s = f - s * f.
  const V s = rough_quotient(f, f + A(2)), s2 = s * s;
  const V series = s2 * atanh_series_from<1, sizeof(A) == 8 ? 10 : 4>(s2);
  const V log_fraction = f + fused_multiply_add(s, series + series - f, lost);
  return fused_multiply_add(exactly_as<V>(k), splat<V>(kLn2), log_fraction);
}

// log(a / b) for positive a and b that are well within the normal range, with one division.
template <class V>
MX_INLINE V log_of_quotient(V a, V b) {
  using A = ScalarOf<V>;
  using I = IntOf<V>;
  using Bits = typename Lanes<V>::Unsigned;  // those of a NaN may overflow
  // The bits of a float are nearly its logarithm, so a / (b * 2^k) is between 2/3 and 3/2.
  constexpr auto half = std::make_unsigned_t<ScalarOf<I>>{1} << (kFractionBits<A> - 1);
  const I k = I(bits_as<Bits>(a) - bits_as<Bits>(b) + half) >> kFractionBits<A>;
  const V near = bits_as<V>(bits_as<Bits>(b) + (Bits(k) << kFractionBits<A>));
  const V s = rough_quotient(a - near, a + near), s2 = s * s;
  const V atanh = s * atanh_series_from<0, sizeof(A) == 8 ? 11 : 4>(s2);
  return fused_multiply_add(exactly_as<V>(k), splat<V>(kLn2), atanh + atanh);
}

// log(1 + r) for finite r > -1/2. NaN for -1 and for anything that is not finite.
template <class V>
MX_INLINE V log_one_plus(V r) {
  using A = ScalarOf<V>;
  const V u = r + A(1);
  return logarithm(u, rough_quotient(r - (u - A(1)), u));
}

}  // namespace mxops
