// The maths is written once over a type V: a scalar in a CUDA thread, a compiler vector on the CPU.
// Both have the arithmetic operators, comparisons and `condition ? a : b`.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>

#include "core/dtype.h"
#include "math/gpu_instructions.h"

namespace mxops {

template <class A>
using SameWidthInt = std::conditional_t<sizeof(A) == 8, int64_t, int32_t>;

template <class V>
concept Vector = requires(V v) { v[0]; };

// cpu/simd.h specialises this for vectors.
template <class V>
struct Lanes {
  using Scalar = V;
  using Int = SameWidthInt<V>;
  using Unsigned = std::make_unsigned_t<Int>;
  static MX_INLINE V from_int(Int number) { return V(number); }
  static MX_INLINE V fma(V a, V b, V c) { return std::fma(a, b, c); }
  static MX_INLINE V strict_fma(V a, V b, V c) { return fma(a, b, c); }
  static MX_INLINE V sqrt(V a) { return std::sqrt(a); }
  static MX_INLINE V max(V a, V b) { return a > b ? a : b; }
  static MX_INLINE V max_or_nan(V a, V b) { return (a > b) | (a != a) ? a : b; }
};

template <class V>
using ScalarOf = typename Lanes<V>::Scalar;
template <class V>
using IntOf = typename Lanes<V>::Int;

template <class A>
inline constexpr A kLargest = std::numeric_limits<A>::max();
template <class A>
inline constexpr A kInfinity = std::numeric_limits<A>::infinity();
template <class A>
inline constexpr A kNaN = std::numeric_limits<A>::quiet_NaN();
// Below or equal to every value.
template <class A>
inline constexpr A kBottom = std::is_integral_v<A> ? std::numeric_limits<A>::min() : -kInfinity<A>;

template <class A>
inline constexpr int kFractionBits = std::numeric_limits<A>::digits - 1;
template <class A>
inline constexpr int kExponentBias = std::numeric_limits<A>::max_exponent - 1;

inline constexpr double kLn2 = 0.693147180559945309417;
inline constexpr double kLog2e = 1.442695040888963407360;

constexpr double power_of_two(int exponent) {
  double value = 1;
  for (; exponent > 0; --exponent) value *= 2;
  for (; exponent < 0; ++exponent) value /= 2;
  return value;
}
template <class A, int exponent>
inline constexpr A kTwoTo = power_of_two(exponent);

template <class To, class From>
MX_INLINE To bits_as(const From& from) {
  return __builtin_bit_cast(To, from);
}

template <class V>
MX_INLINE V splat(ScalarOf<V> value) {
  return value - V{};
}

template <class V>
MX_INLINE V float_of(IntOf<V> number) {
  return Lanes<V>::from_int(number);
}

template <class V>
MX_INLINE V fused_multiply_add(V a, V b, V c) {
  return Lanes<V>::fma(a, b, c);
}

// Within 2 units in the last place, for a normal b whose inverse is normal too.
template <class V>
MX_INLINE V rough_quotient(V a, V b) {
  if constexpr (OnGpu<V>) return a * GpuInstructions::reciprocal(b);
  return a / b;
}

// NaN where b is NaN. Where only a is NaN, either operand.
template <class V>
MX_INLINE V larger(V a, V b) {
  if constexpr (OnGpu<V>) return GpuInstructions::max_or_nan(a, b);
  return Lanes<V>::max(a, b);
}

// `floor` where v is NaN.
template <class V>
MX_INLINE V number_at_least(V v, V floor) {
  if constexpr (OnGpu<V>) return std::fmax(v, floor);
  return v > floor ? v : floor;
}

template <class V>
MX_INLINE V larger_or_nan(V a, V b) {
  if constexpr (OnGpu<V>) return GpuInstructions::max_or_nan(a, b);
  return Lanes<V>::max_or_nan(a, b);
}

// For v from 0 up; a NaN gives anything. On a GPU it costs nothing after a multiplication.
template <class V>
MX_INLINE V at_most_one(V v) {
  if constexpr (OnGpu<V>) return GpuInstructions::saturate(v);
  return splat<V>(1) < v ? splat<V>(1) : v;
}

// Adds 1 to `count` where a equals b, and `term` to `sum` elsewhere.
template <class V>
MX_INLINE void count_or_add(V a, V b, IntOf<V>& count, V& sum, V term) {
  if constexpr (OnGpu<V>) {
    GpuInstructions::count_or_add(a, b, count, sum, term);
  } else {
    count += a == b ? splat<IntOf<V>>(1) : IntOf<V>{};
    sum += a == b ? V{} : term;
  }
}

template <class V>
MX_INLINE V magnitude(V v) {
  return bits_as<V>(bits_as<IntOf<V>>(v) & kLargest<ScalarOf<IntOf<V>>>);
}

// Negates v where `signed_by` has its sign bit set.
template <class V>
MX_INLINE V times_sign_of(V v, V signed_by) {
  using I = IntOf<V>;
  return bits_as<V>(bits_as<I>(v) ^ (bits_as<I>(signed_by) & kBottom<ScalarOf<I>>));
}

template <class V>
MX_INLINE auto is_nan(V v) {
  const V same = v;
  return v != same;
}

template <class V>
MX_INLINE auto is_same_value(V a, V b) {
  return (a == b) | (is_nan(a) & is_nan(b));
}

template <class V>
MX_INLINE auto is_finite(V v) {
  return magnitude(v) <= kLargest<ScalarOf<V>>;
}

}  // namespace mxops
