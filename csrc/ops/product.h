// prod and nanprod, and their gradient. They work in double, with the exponent kept apart, so that
// no partial product leaves the range.
#pragma once

#include "math/elementary.h"
#include "ops/op.h"

namespace mxops {

// mantissa * 2^exponent * 0^zeros. Counting the zeros lets a gradient divide one out again.
template <class V>
struct Factor {
  using I = IntOf<V>;
  static constexpr int64_t kShift = kFractionBits<double>, kBias = kExponentBias<double>;

  V mantissa;
  I exponent, zeros;

  // The mantissa's size is from 2^-51 (for a subnormal x) up to 4, unless x is not finite.
  static MX_INLINE Factor of(V x) {
    const V floor = bits_as<V>(bits_as<I>(x) & (2 * kBias + 1) << kShift);
    const V most = splat<V>(kTwoTo<double, kBias - 1>);
    const I power = bits_as<I>(floor < most ? floor : most);
    const V mantissa = x * bits_as<V>((2 * kBias << kShift) - power);
    return {mantissa, ((power >> kShift) & (2 * kBias + 1)) - kBias, I{}};
  }

  // The same, with a zero counted and replaced by 1 of its sign.
  static MX_INLINE Factor counting(V x) {
    Factor factor = of(x == 0 ? bits_as<V>(bits_as<I>(x) | kBias << kShift) : x);
    factor.zeros = x == 0 ? I{} + 1 : I{};
    return factor;
  }

  MX_INLINE Factor operator*(const Factor& other) const {
    return {mantissa * other.mantissa, exponent + other.exponent, zeros + other.zeros};
  }

  MX_INLINE Factor operator/(const Factor& other) const {
    return {mantissa / other.mantissa, exponent - other.exponent, zeros - other.zeros};
  }

  MX_INLINE Factor normalised() const {
    return of(mantissa) * Factor{splat<V>(1), exponent, zeros};
  }

  // In two steps, since a double cannot hold every power of two that is needed.
  MX_INLINE V value() const {
    const I limit = I{} + 2 * (kBias - 1);
    const I biased = (exponent > limit ? limit : exponent < -limit ? -limit : exponent) + 2 * kBias;
    const I half = (biased >> 1) & (2 * kBias + 1);
    const V whole = mantissa * bits_as<V>(half << kShift) * bits_as<V>((biased - half) << kShift);
    return zeros > 0 ? mantissa * 0 : whole;
  }
};

template <class V>
struct Products {
  using Term = Factor<V>;
  using Total = Factor<V>;
  static constexpr bool kRounds = true;
  static constexpr int groups_per_fold = 2;  // more subnormal factors could underflow the mantissa

  static MX_INLINE Term neutral() { return {splat<V>(1), IntOf<V>{}, IntOf<V>{}}; }
  static MX_INLINE Total start() { return neutral(); }
  static MX_INLINE Total total_of(const Term& term) { return term.normalised(); }
  static MX_INLINE Term combine(const Term& a, const Term& b) { return a * b; }
  static MX_INLINE void fold(Total& total, const Term& term) { total = total_of(total * term); }
  static MX_INLINE void merge(Total& total, const Total& other) { fold(total, other); }
};

// With kGradient, kRowValue holds the incoming gradient.
template <bool kGradient>
struct Product : Op<double> {
  static constexpr bool kHasMap = kGradient, kRereads = kGradient, kRunsInRegisters = false;
  double nan_factor;  // 1 for nanprod, NaN for prod

  static Product of(bool skips_nan) { return {{}, skips_nan ? 1 : kNaN<double>}; }

  template <class V>
  using Row = Factor<V>;

  template <class V>
  MX_INLINE Factor<V> factor_of(V x) const {
    x = is_nan(x) ? splat<V>(nan_factor) : x;
    return kGradient ? Factor<V>::counting(x) : Factor<V>::of(x);
  }

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    using V = typename Tile::V;
    tile.reduce(
        Products<V>{}, uses<kUseInput | kBusy>,
        [*this](auto&, auto& element) MX_LAMBDA { return factor_of(element.input); },
        [](auto& row, Factor<V> product) { row = product; });
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, const Row<V>& other) const {
    Products<V>::merge(row, other);
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    using V = typename Tile::V;
    if constexpr (kGradient) {
      tile.load(kRowValue,
                [](auto& row, V gradient) { row = row * Factor<V>::counting(gradient); });
    } else {
      tile.store(kRowResult, [](auto& row) { return row.value(); });
    }
  }

  template <class Tile>
  MX_INLINE void map(Tile& tile) const {
    using V = typename Tile::V;
    tile.map(uses<kUseInput>, [*this](auto& row, auto& element) MX_LAMBDA {
      return is_nan(element.input) ? splat<V>(nan_factor - 1)
                                   : (row / factor_of(element.input)).value();
    });
  }
};

}  // namespace mxops
