// The state that the softmax family and the per-token functions share: a row's maximum and its sum
// of exponentials. States of different chunks merge by rescaling to the higher maximum, which is
// the online softmax of Milakov and Gimelshein (2018).
#pragma once

#include "math/logarithm.h"
#include "ops/temperature.h"

namespace mxops {

// Exponentials are held times 2^kLift, so that a sum of many that are below the smallest normal
// keeps its precision.
inline constexpr int kLift = 44;

// Moves sums of exponentials from one maximum to a higher one.
template <class V>
struct Rescaling {
  using A = ScalarOf<V>;
  V z;  // of the old maximum under the new one
  V growth, power;

  // exp(z) = (1 + growth) * power / 2^kLift. Multiplying by 1 + growth would round by eps at each
  // merge, and a slowly rising row has thousands. Adding errs only in proportion to the step.
  MX_INLINE void apply(WideSum<V>& sum) const {
    sum.add((sum.high + sum.low) * growth);
    // In two steps only where the factor may be subnormal, since the first could overflow.
    const V unlift = splat<V>(kTwoTo<A, -kLift>);
    sum.multiply(power > A(1) ? power * unlift : power);
    sum.multiply(power > A(1) ? splat<V>(1) : unlift);
  }
};

template <class V>
struct OnlineSoftmax {
  using A = ScalarOf<V>;
  static constexpr A kLifted = kTwoTo<A, kLift>, kUnlifted = kTwoTo<A, -kLift>;

  Exponent<V> exponent;
  V maxval;
  WideSum<V> sum;  // of lifted exponentials, less those counted in `maxima`
  V maxima;        // how many elements equal maxval, where a pass counts them apart

  template <Accuracy accuracy>
  MX_INLINE V lifted_exp(V x) const {
    return exponent.template exp<accuracy, kLift>(x);
  }

  MX_INLINE V lifted_total() const {
    return fused_multiply_add(maxima, splat<V>(kLifted), sum.value());
  }

  // sum(exp(z)) - 1. With the maxima counted apart, it keeps its digits however small it is.
  MX_INLINE V excess() const {
    return fused_multiply_add(sum.high, splat<V>(kUnlifted), maxima - A(1)) + sum.low * kUnlifted;
  }

  MX_INLINE V log_total() const { return log_one_plus(excess()); }

  MX_INLINE Rescaling<V> raise_maxval(V higher) {
    const auto rises = maxval != higher;
    if constexpr (!Vector<V>) {
      if (!rises) return {V{}, V{}, kLifted};  // one side of every merge
    }
    sum.add(rises ? maxima * kLifted : V{});
    maxima = rises ? V{} : maxima;
    exponent.set_maxval(higher);
    const V old = Exponent<V>::finite(maxval);
    const V gap = fused_multiply_add(old, magnitude(exponent.shrink), exponent.shift);
    const V lowest = exponent.from_log2 * kVanishingExponent<A, kLift>;
    const Exp2Parts<kLift, V> parts(larger(lowest, gap), exponent.to_log2);
    const Rescaling<V> rescaling{gap * exponent.to_z, exp2_minus_one(parts.fraction), parts.power};
    rescaling.apply(sum);
    maxval = higher;
    return rescaling;
  }

  // Both states must have the same maxval.
  MX_INLINE void add(const OnlineSoftmax& other) {
    sum.add(other.sum);
    sum.normalize();
    maxima += other.maxima;
  }
};

// Sets row.maxval.
template <class Tile, class Input, class A>
MX_INLINE void scan_maxval(Tile& tile, Input logits, Ranking<A> ranking) {
  tile.template maximum<NaNs::kAnything>(logits, ranking, [](auto& row, auto maxval) {
    row.maxval = maxval;
    row.exponent.set_maxval(maxval);
  });
}

// Sets row.sum, from row.maxval. Pass kNewStash to keep the exponentials.
template <Accuracy accuracy, int lift = kLift, class Tile, class Input, class... Keep>
MX_INLINE void scan_exponentials(Tile& tile, Input logits, Keep... keep) {
  using V = typename Tile::V;
  tile.reduce(
      SumsWithin<accuracy, V>{}, reads<kHeavy>(logits, keep...),
      [](auto& sums, const auto& row, V x, auto&... stash) MX_LAMBDA {
        const V e = row.exponent.template exp<accuracy, lift>(x);
        sums(0) += e;
        ((stash = e), ...);
      },
      [](auto& row, auto totals) {
        row.sum = totals(0);
        row.maxima = V{};
      });
}

// The same, but in the rows where `wanted(row)`, the maxima are counted instead of summed. The
// logarithm of a near certainty is -log1p(the others), which adding 1 to them would round away.
// The other rows get the bits that scan_exponentials gives them. Pass kNewStash to keep the gaps.
template <Accuracy accuracy, class Tile, class Input, class Wanted, class... Keep>
MX_INLINE void scan_exponentials_below_maxval(Tile& tile, Input logits, Wanted wanted,
                                              Keep... keep) {
  using V = typename Tile::V;
  using A = ScalarOf<V>;
  const auto add_any = [wanted](auto& partial, const auto& row, V x, auto&... stash) MX_LAMBDA {
    const V counted_gap = wanted(row) ? V{} : splat<V>(kNaN<A>);
    const V e = row.template lifted_exp<accuracy>(x);
    count_or_add(row.exponent.gap(x), counted_gap, partial.count, partial.sums(0), e);
    ((stash = row.exponent.gap(x)), ...);
  };
  const auto add_lower = [](auto& partial, const auto& row, V x, auto&... stash) MX_LAMBDA {
    partial.sums(0) += row.template lifted_exp<accuracy>(x);
    ((stash = row.exponent.gap(x)), ...);
  };
  tile.reduce(SumAndCount<accuracy, V>{}, reads<kHeavy>(logits, keep...),
              WithShortcut{add_any, add_lower}, [](auto& row, auto total) {
                row.sum = total.sums(0);
                row.maxima = float_of<V>(total.count);
              });
}

}  // namespace mxops
