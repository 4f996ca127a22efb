// prod and nanprod, and their gradient. They work in double, with the exponent kept apart, so that
// no partial product leaves the range.
#pragma once

#include "core/op.h"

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

  MX_INLINE Factor operator*(const Factor& other) const {
    return {mantissa * other.mantissa, exponent + other.exponent, zeros + other.zeros};
  }

  MX_INLINE Factor operator/(const Factor& other) const {
    return {mantissa / other.mantissa, exponent - other.exponent, zeros - other.zeros};
  }

  MX_INLINE Factor normalized() const {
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
  using Partial = Factor<V>;
  using Total = Factor<V>;
  // That is at most four factors, whose mantissas stay in range even if they are whole floats.
  static constexpr int kRoundings = 2;

  static MX_INLINE Partial neutral() { return {splat<V>(1), IntOf<V>{}, IntOf<V>{}}; }
  static MX_INLINE Partial combine(const Partial& a, const Partial& b) { return a * b; }
  static MX_INLINE Total total_of(const Partial& partial) { return partial.normalized(); }
  static MX_INLINE void fold(Total& total, const Partial& more) { total = total_of(total * more); }
  static MX_INLINE void merge(Total& total, const Total& other) { fold(total, other); }
};

// A plain product, and the smallest size that it has had on the way.
template <class V>
struct WatchedProduct {
  V product, least;

  MX_INLINE void operator*=(V factor) {
    product *= factor;
    least = least < magnitude(product) ? least : magnitude(product);
  }

  // Overflow and NaN last to the end, but a subnormal may grow again, with its digits lost.
  MX_INLINE auto stayed_in_range() const {
    return is_finite(product) & (least >= kTwoTo<double, 1 - kExponentBias<double>>);
  }
};

template <class V>
struct WatchedProducts : Exact<WatchedProducts<V>, WatchedProduct<V>> {
  using Partial = WatchedProduct<V>;
  static MX_INLINE Partial neutral() { return {splat<V>(1), splat<V>(1)}; }
  static MX_INLINE Partial combine(Partial a, const Partial& b) {
    a.least = a.least < b.least ? a.least : b.least;
    a *= b.product;
    return a;
  }
};

// Four floats cannot leave a double's range, so only the product of two such runs needs watching.
template <class V>
struct WatchedFloatProducts {
  using Partial = V;
  using Total = WatchedProduct<V>;
  static constexpr int kRoundings = 3;

  static MX_INLINE V neutral() { return splat<V>(1); }
  static MX_INLINE V combine(V a, V b) { return a * b; }
  static MX_INLINE Total total_of(V partial) { return {partial, magnitude(partial)}; }
  static MX_INLINE void fold(Total& total, V partial) { merge(total, total_of(partial)); }
  static MX_INLINE void merge(Total& total, const Total& other) {
    WatchedProducts<V>::merge(total, other);
  }
};

// What the product and its gradient share. With kCountsZeros, a zero is replaced by 1 of its sign.
template <bool kCountsZeros>
struct ProductBase : Op<double> {
  using Formats = FormatList<Format<float>, Format<double>>;
  static constexpr bool kRunsInRegisters = false;
  double nan_factor;  // 1 for nanprod, NaN for prod

  template <class V>
  using Row = Factor<V>;

  // Only a float64 needs its exponent split off at once.
  template <class Stored, class V>
  static MX_INLINE Factor<V> factor_of(V x) {
    using I = IntOf<V>;
    const I zeros = kCountsZeros ? (x == 0 ? I{} + 1 : I{}) : I{};
    if constexpr (kCountsZeros) x = x == 0 ? times_sign_of(splat<V>(1), x) : x;
    Factor<V> factor = std::is_same_v<Stored, double> ? Factor<V>::of(x) : Factor<V>{x, I{}, I{}};
    factor.zeros = zeros;
    return factor;
  }

  template <class Tile, class Input>
  MX_INLINE void scan_factors(Tile& tile, Input input) const {
    using V = typename Tile::V;
    // The quick way first. A mantissa of 0 marks the rows that it fails.
    using Quick = std::conditional_t<std::is_same_v<typename Tile::Input, float>,
                                     WatchedFloatProducts<V>, WatchedProducts<V>>;
    tile.reduce(
        Quick{}, reads(input), [](auto& partial, const auto&, V x) MX_LAMBDA { partial *= x; },
        [](auto& row, WatchedProduct<V> total) {
          row = Factor<V>::of(total.stayed_in_range() ? total.product : V{});
        });
    if (!tile.any([](auto& row) { return row.mantissa == 0; })) return;
    tile.reduce(
        Products<V>{}, reads<kHeavy>(input),
        [nan_factor = nan_factor](Factor<V>& product, const auto&, V x) MX_LAMBDA {
          product = product * factor_of<typename Tile::Input>(is_nan(x) ? splat<V>(nan_factor) : x);
        },
        [](auto& row, Factor<V> product) {
          const auto failed = row.mantissa == 0;
          row = {failed ? product.mantissa : row.mantissa, failed ? product.exponent : row.exponent,
                 failed ? product.zeros : row.zeros};
        });
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, const Row<V>& other) const {
    Products<V>::merge(row, other);
  }
};

struct Product : ProductBase<false> {
  static constexpr bool kRereads = false;

  static constexpr ElementInput<0, Fill::kOne> kX{};
  static constexpr RowOutput<1> kResult{};
  static constexpr auto kOperands = declare(kX, kResult);

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    scan_factors(tile, kX);
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    tile.store(kResult, [](auto& row) { return row.value(); });
  }
};

// dx = dy * product / x.
struct ProductGrad : ProductBase<true> {
  static constexpr ElementInput<0, Fill::kOne> kX{};
  static constexpr ElementOutput<1> kDx{};
  static constexpr RowInput<2> kDy{};
  static constexpr auto kOperands = declare(kX, kDx, kDy);

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    scan_factors(tile, kX);
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    tile.load(kDy, [](auto& row, auto dy) { row = row * factor_of<double>(dy); });
  }

  template <class Tile>
  MX_INLINE void map(Tile& tile) const {
    using V = typename Tile::V;
    tile.map(reads<kHeavy>(kX), writes(kDx),
             [at_nan = nan_factor - 1](const auto& row, V x) MX_LAMBDA {
               return is_nan(x) ? splat<V>(at_nan) : (row / factor_of<double>(x)).value();
             });
  }
};

}  // namespace mxops
