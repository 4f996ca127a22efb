// The core that the softmax family and the per-token functions share: how a logit becomes an
// exponent, and a row's (top, sum of exponentials) state with its merge rule.
#pragma once

#include "math/elementary.h"
#include "ops/op.h"

namespace mxops {

// Forward passes hold exponentials times 2^kLift, so that results down to the smallest subnormal
// keep their precision until the last multiplication.
inline constexpr int kLift = 44;

// Maps x to z = (sign * x - top) / temperature, in two steps: gap(x), then a multiplication.
// The top is subtracted before dividing, or large logits would leave a residue.
template <class V>
struct Exponent {
  using A = ScalarOf<V>;
  // x - top can overflow, and a temperature above 1 would bring it back into range.
  static constexpr A kShrink = kTwoTo<A, -32>;

  V shrink;    // sign * (kShrink or 1)
  V shift;     // -top * |shrink|
  V to_z;      // gap -> z
  V to_log2;   // gap -> z * log2(e)
  V per_log2;  // its inverse

  // A temperature that is not positive and finite makes every result NaN.
  MX_INLINE void set_temperature(V temperature, A sign) {
    const V factor = temperature > A(1) ? splat<V>(kShrink) : splat<V>(1);
    const V tiny = splat<V>(2 / kLargest<A>);
    const V divisor = (temperature > A(0)) & (temperature <= kLargest<A>)
                          ? larger(tiny, temperature * factor)
                          : splat<V>(kNaN<A>);
    shrink = factor * sign;
    shift = V{};
    to_z = A(1) / divisor;
    to_log2 = A(kLog2e) / divisor;
    per_log2 = divisor * A(kLn2);
  }

  // An all -inf chunk gets a finite top, so that its exponentials are 0 rather than NaN.
  static MX_INLINE V finite(V top) { return larger(splat<V>(-kLargest<A>), top); }
  MX_INLINE void set_top(V top) { shift = -finite(top) * magnitude(shrink); }

  MX_INLINE V gap(V x) const { return fused_multiply_add(x, shrink, shift); }
  MX_INLINE V slope() const { return shrink * to_z; }  // dz/dx

  // Raises a gap to the point where its exponential is exactly 0.
  template <int lift>
  MX_INLINE V clamp(V gap) const {
    return larger(per_log2 * A(-kExponentBias<A> - lift), gap);
  }

  template <int lift>
  MX_INLINE V exp_of_clamped(V gap) const {
    return Exp2Parts<lift, V>(gap, to_log2).value();
  }

  template <int lift>
  MX_INLINE V exp(V gap) const {
    return exp_of_clamped<lift>(clamp<lift>(gap));
  }
};

// The call's temperature: a number, unless the kTemperature slot holds one for each row.
template <class A>
struct Temperature {
  A sign;  // -1 for softmin
  Exponent<A> fixed;

  // Works in double, so that each constant is rounded once.
  static Temperature of(double temperature, A sign = 1) {
    Exponent<double> e;
    e.set_temperature(temperature, sign);
    return {sign, {A(e.shrink), 0, A(e.to_z), A(e.to_log2), A(e.per_log2)}};
  }

  template <class Tile>
  MX_INLINE void begin(Tile& tile) const {
    using V = typename Tile::V;
    if (tile.has(kTemperature)) {
      tile.load(kTemperature, [&](auto& row, V t) { row.exponent.set_temperature(t, sign); });
    } else {
      tile.each([&](auto& row) {
        row.exponent = {splat<V>(fixed.shrink), V{}, splat<V>(fixed.to_z), splat<V>(fixed.to_log2),
                        splat<V>(fixed.per_log2)};
      });
    }
  }
};

template <class V>
struct ExpState {
  using A = ScalarOf<V>;
  static constexpr A kLifted = kTwoTo<A, kLift>, kUnlift = kTwoTo<A, -kLift>;

  Exponent<V> exponent;
  V top;
  WideSum<V> sum;  // of lifted exponentials, less those counted in `ties`
  V ties;          // elements equal to the top, where an op counts them apart

  MX_INLINE V log_sum() const {
    return log_one_plus(fused_multiply_add(sum.high, splat<V>(kUnlift), ties - A(1)) +
                        sum.low * kUnlift);
  }

  // Moves sums of exponentials from one top to a higher one.
  struct Rebase {
    V gap, clamped, growth, power;

    // Multiplying by 1 + growth would round by eps at each merge, and a slowly rising row has
    // thousands. Adding sum * growth errs only in proportion to the step.
    MX_INLINE void apply(WideSum<V>& wide) const {
      wide.add((wide.high + wide.low) * growth);
      wide.multiply(power);
      wide.multiply(splat<V>(kUnlift));
    }
  };

  MX_INLINE Rebase raise_top(V higher) {
    const auto moves = top != higher;
    sum.add(moves ? ties * kLifted : V{});
    ties = moves ? V{} : ties;
    exponent.set_top(higher);
    const V gap =
        fused_multiply_add(Exponent<V>::finite(top), magnitude(exponent.shrink), exponent.shift);
    const V clamped = exponent.template clamp<kLift>(gap);
    const Exp2Parts<kLift, V> parts(clamped, exponent.to_log2);
    const Rebase rebase{gap, clamped, parts.fraction * exp2_slope(parts.fraction), parts.power};
    rebase.apply(sum);
    top = higher;
    return rebase;
  }

  // Both states must have the same top.
  MX_INLINE void add(const ExpState& other) {
    sum.add(other.sum);
    sum.normalise();
    ties += other.ties;
  }
};

template <class Tile>
MX_INLINE void scan_top(Tile& tile, ScalarOf<typename Tile::V> sign) {
  using V = typename Tile::V;
  tile.reduce(
      Largest<V>{}, uses<kUseInput>,
      [sign](auto&, auto& element) MX_LAMBDA { return element.input * sign; },
      [](auto& row, V top) {
        row.top = top;
        row.exponent.set_top(top);
      });
}

// Sets row.sum from row.top.
template <class Tile, class Uses>
MX_INLINE void scan_exponentials(Tile& tile, Uses uses, int groups_per_fold) {
  using V = typename Tile::V;
  tile.reduce(
      Sums<V>{groups_per_fold}, uses,
      [](auto& row, auto& element) MX_LAMBDA {
        element.stash = row.exponent.template exp<kLift>(row.exponent.gap(element.input));
        return Several<V, 1>{element.stash};
      },
      [](auto& row, auto total) { row.sum = total(0); });
}

}  // namespace mxops
