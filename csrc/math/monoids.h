// The ways to reduce a row. A back end `combine`s Terms in groups of four, combines up to
// `groups_per_fold` of those, `fold`s the result into a Total, and `merge`s the Totals of different
// lanes or threads.
#pragma once

#include "math/lanes.h"

namespace mxops {

// A sum carried in two floats: about twice the precision of V, with no wider hardware type.
template <class V>
struct WideSum {
  V high, low;

  MX_INLINE void add(V term) {
    const V sum = high + term, taken = sum - high;
    low += (high - (sum - taken)) + (term - taken);
    high = sum;
  }

  MX_INLINE void add(const WideSum& other) {
    low += other.low;
    add(other.high);
  }

  // `low` is NaN once `high` is infinite.
  MX_INLINE V value() const { return is_finite(high) ? high + low : high; }

  // Keeps `low` small, so that any number of additions can follow.
  MX_INLINE void normalise() {
    const V sum = value();
    low -= sum - high;
    high = sum;
  }

  MX_INLINE void multiply(V power_of_two) {
    high *= power_of_two;
    low *= power_of_two;
  }
};

template <class T, int count>
struct Several {
  T item[count];
  MX_INLINE T& operator()(int i) { return item[i]; }
  MX_INLINE const T& operator()(int i) const { return item[i]; }
};

template <class V, int count = 1>
struct Sums {
  using Term = Several<V, count>;
  using Total = Several<WideSum<V>, count>;
  static constexpr bool kRounds = true;
  // Each one can add half an eps to the error, which is otherwise one eps.
  int groups_per_fold;

  static MX_INLINE Term neutral() { return {}; }
  static MX_INLINE Total start() { return {}; }
  static MX_INLINE Total total_of(const Term& term) {
    Total total;
    MX_UNROLL for (int i = 0; i < count; ++i) total(i) = {term(i), V{}};
    return total;
  }
  static MX_INLINE Term combine(Term a, const Term& b) {
    MX_UNROLL for (int i = 0; i < count; ++i) a(i) += b(i);
    return a;
  }
  static MX_INLINE void fold(Total& total, const Term& term) {
    MX_UNROLL for (int i = 0; i < count; ++i) total(i).add(term(i));
  }
  static MX_INLINE void merge(Total& total, const Total& other) {
    MX_UNROLL for (int i = 0; i < count; ++i) total(i).add(other(i));
  }
};

// A monoid that never rounds, so that its Total is just a Term.
template <class Rule, class V>
struct Exact {
  using Term = V;
  using Total = V;
  static constexpr bool kRounds = false;
  static constexpr int groups_per_fold = 0;  // no limit

  static MX_INLINE V start() { return Rule::neutral(); }
  static MX_INLINE V total_of(V term) { return term; }
  static MX_INLINE void fold(V& total, V term) { total = Rule::combine(total, term); }
  static MX_INLINE void merge(V& total, V other) { fold(total, other); }
};

// The result is arbitrary where there is a NaN.
template <class V>
struct Largest : Exact<Largest<V>, V> {
  static MX_INLINE V neutral() { return splat<V>(kBottom<ScalarOf<V>>); }
  static MX_INLINE V combine(V a, V b) { return larger(a, b); }
};

template <class V>
struct LargestOrNaN : Exact<LargestOrNaN<V>, V> {
  static MX_INLINE V neutral() { return splat<V>(kBottom<ScalarOf<V>>); }
  static MX_INLINE V combine(V a, V b) { return larger_or_nan(a, b); }
};

template <class I>
struct Earliest : Exact<Earliest<I>, I> {
  static MX_INLINE I neutral() { return splat<I>(kLargest<ScalarOf<I>>); }
  static MX_INLINE I combine(I a, I b) { return a < b ? a : b; }
};

// Wraps on overflow, as torch does; the build passes -fwrapv.
template <class I>
struct IntegerSum : Exact<IntegerSum<I>, I> {
  static MX_INLINE I neutral() { return I{}; }
  static MX_INLINE I combine(I a, I b) { return a + b; }
};

}  // namespace mxops
