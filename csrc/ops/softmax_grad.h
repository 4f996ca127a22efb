// The gradients of softmax, softmin and log_softmax.
#pragma once

#include "ops/exponent.h"
#include "ops/ranged_sum.h"

namespace mxops {

// Stores each row's top, for a backward pass that starts from the input.
template <class A>
struct RowTop : Op<A> {
  static constexpr bool kRereads = false;
  A sign;

  template <class V>
  using Row = ExpState<V>;

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    scan_top(tile, sign);
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, const Row<V>& other) const {
    row.top = larger(row.top, other.top);
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    tile.store(kStats, [](auto& row) { return row.top; });
  }
};

// With weights w proportional to the probabilities, and g the incoming gradient:
//   softmax      dz = p * (g - sum(w * g) / sum(w))
//   log_softmax  dz = g - w * sum(g) / sum(w)
// Dividing by sum(w), though it is nominally 1, cancels the rounding of a saved 16-bit output.
//
// kExp: the weights are exponentials of the saved tensor, which is either log_softmax's output
// or, when kStats holds the tops, the input. Otherwise the saved tensor is softmax's output.
template <class A, bool kLog, bool kExp>
struct SoftmaxGrad : Op<A> {
  static constexpr bool kHasSecond = true, kHasMap = true;
  Temperature<A> temperature;

  template <class V>
  struct Row {
    Exponent<V> exponent;
    V slope;
    WideSum<V> weight;
    RangedSum<V, 1> ranged;
    // For the temperature's gradient: sums of w * z, and of z times the terms of `ranged`.
    WideSum<V> weight_moment, moment;
    V gradient_scale, centre, factor;
  };

  template <class V>
  static MX_INLINE V weight_of(const Row<V>& row, V saved) {
    return kExp ? row.exponent.template exp<0>(row.exponent.gap(saved)) : saved;
  }

  template <class Tile>
  MX_INLINE void begin(Tile& tile) const {
    using V = typename Tile::V;
    temperature.begin(tile);
    tile.each([](auto& row) { row.slope = row.exponent.slope(); });
    if (tile.has(kStats)) {
      tile.load(kStats, [](auto& row, V top) { row.exponent.set_top(top); });
    } else if (kExp) {
      tile.each([](auto& row) { row.exponent.set_temperature(splat<V>(1), 1); });
    }
  }

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    using V = typename Tile::V;
    scan_in_range(tile, [&](auto scale_of, auto extra) {
      tile.reduce(
          Sums<V, 2>{kWithin32Eps},
          uses<extra | kUseInput | kUseSecond | (kExp ? kSetStash | kBusy : 0)>,
          [scale_of](auto& row, auto& element) MX_LAMBDA {
            const V w = element.stash = weight_of(row, element.input);
            const V g = element.second * scale_of(row);
            return Several<V, 2>{w, kLog ? g : w * g};
          },
          [](auto& row, auto total) {
            row.weight = total(0);
            row.ranged.sum = total(1);
          });
    });
    if constexpr (kExp) {
      if (tile.has(kRowResult)) scan_moments(tile);
    }
  }

  template <class Tile>
  MX_INLINE void scan_moments(Tile& tile) const {
    using V = typename Tile::V;
    tile.reduce(
        Sums<V, 2>{kWithin32Eps}, uses<kUseInput | kUseSecond | kRare>,
        [](auto& row, auto& element) MX_LAMBDA {
          const V exact = row.exponent.gap(element.input) * row.exponent.to_z;
          const V z = exact == -kInfinity<A> ? V{} : exact;
          const V wz = weight_of(row, element.input) * z;
          return Several<V, 2>{wz, element.second * row.ranged.scale * (kLog ? z : wz)};
        },
        [](auto& row, auto total) {
          row.weight_moment = total(0);
          row.moment = total(1);
        });
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, Row<V> other) const {
    const V scale = row.ranged.scale;
    row.ranged.merge(other.ranged);
    row.weight.add(other.weight);
    row.weight.normalise();
    if constexpr (kExp) {
      row.weight_moment.add(other.weight_moment);
      row.moment.multiply(row.ranged.scale / scale);
      other.moment.multiply(row.ranged.scale / other.ranged.scale);
      row.moment.add(other.moment);
    }
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    using V = typename Tile::V;
    tile.each([](auto& row) {
      const V weight = row.weight.value();
      const V inverse = weight == A(0) && !kExp ? V{} : A(1) / weight;
      row.gradient_scale = row.ranged.scale;
      row.centre = row.ranged.sum.value() * inverse;
      row.factor = row.slope / row.ranged.scale * (kExp && !kLog ? inverse : splat<V>(1));
    });
    if (kExp && tile.has(kRowResult)) {
      // dT = -sum(dz * z) / T, and 0 for a row with nothing in it.
      tile.store(kRowResult, [&](auto& row) {
        const V sum = row.moment.value() - row.centre * row.weight_moment.value();
        return row.weight.high == A(0) ? V{} : -sum * row.factor * temperature.sign;
      });
    }
  }

  template <class V>
  static MX_INLINE V gradient(const Row<V>& row, V w, V g) {
    if constexpr (kLog) {
      return fused_multiply_add(w, -row.centre, g * row.gradient_scale) * row.factor;
    } else {
      // Halved, since the difference of two finite values can overflow.
      const V half = fused_multiply_add(g, row.gradient_scale * A(0.5), row.centre * A(-0.5));
      return half * w * (row.factor + row.factor);
    }
  }

  template <class Tile>
  MX_INLINE void map(Tile& tile) const {
    if constexpr (kExp) {
      if (tile.keeps_stash()) {
        return tile.map(uses<kUseStash | kUseSecond>, [](auto& row, auto& element) MX_LAMBDA {
          return gradient(row, element.stash, element.second);
        });
      }
    }
    tile.map(uses<kUseInput | kUseSecond | kBusy>, [](auto& row, auto& element) MX_LAMBDA {
      return gradient(row, weight_of(row, element.input), element.second);
    });
  }
};

}  // namespace mxops
