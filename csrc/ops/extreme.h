// max, min, argmax and argmin, and the equality-mask gradient.
#pragma once

#include "ops/op.h"

namespace mxops {

// kRowValue may hold `initial`. kWithIndex stores the position instead of the value.
template <class A, bool kWithIndex>
struct Extreme : Op<A> {
  static constexpr bool kRereads = kWithIndex, kFillIsNeutral = false;
  using Bits = SameWidthInt<A>;
  Bits flip;  // reverses the order for min: the sign bit of a float, every bit of an integer

  static Extreme of(bool is_min) {
    return {{}, !is_min ? 0 : std::is_integral_v<A> ? Bits{-1} : kBottom<Bits>};
  }

  template <class V>
  struct Row {
    V best;
    IntOf<V> position;
  };

  template <class V>
  MX_INLINE V flipped(V value) const {
    return bits_as<V>(bits_as<IntOf<V>>(value) ^ flip);
  }

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    using V = typename Tile::V;
    using I = IntOf<V>;
    tile.reduce(
        LargestOrNaN<V>{}, uses<kUseInput>,
        [*this](auto&, auto& element) MX_LAMBDA { return flipped(element.input); },
        [](auto& row, V best) { row.best = best; });
    if constexpr (kWithIndex) {
      tile.reduce(
          Earliest<I>{}, uses<kUseInput | kBusy>,
          [*this](auto& row, auto& element) MX_LAMBDA {
            // Nothing equals a NaN best, and no element is NaN unless the best is.
            const V x = element.input;
            return (x == flipped(row.best)) | is_nan(x) ? element.position : Earliest<I>::neutral();
          },
          [](auto& row, I position) { row.position = position; });
    }
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, const Row<V>& other) const {
    using First = Earliest<IntOf<V>>;
    const V best = larger_or_nan(row.best, other.best);
    if constexpr (kWithIndex) {
      const auto offer = [&](const Row<V>& side) {
        return (side.best == best) | is_nan(side.best) ? side.position : First::neutral();
      };
      row.position = First::combine(offer(row), offer(other));
    }
    row.best = best;
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    using V = typename Tile::V;
    if constexpr (kWithIndex) {
      tile.store(kRowResult, [](auto& row) { return row.position; });
    } else {
      if (tile.has(kRowValue)) {
        tile.load(kRowValue, [&](auto& row, V initial) {
          row.best = larger_or_nan(row.best, flipped(initial));
        });
      }
      tile.store(kRowResult, [&](auto& row) { return flipped(row.best); });
    }
  }
};

// Mirrored in torch_mxops/_ops/extreme.py.
enum class Ties : int { kAll, kSplit, kFirst };

// kStats holds the result, kRowSecond its gradient, and kRowValue may hold `initial`.
template <class A>
struct ExtremeGrad : Op<A> {
  static constexpr bool kHasMap = true, kFillIsNeutral = false;
  Ties ties;

  template <class V>
  struct Row {
    V best, gradient;
    WideSum<V> count;
    IntOf<V> first;
  };

  MX_INLINE bool scans() const { return ties != Ties::kAll; }

  template <class Tile>
  MX_INLINE void begin(Tile& tile) const {
    using V = typename Tile::V;
    tile.load(kStats, [](auto& row, V best) { row.best = best; });
    tile.load(kRowSecond, [](auto& row, V gradient) { row.gradient = gradient; });
  }

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    using V = typename Tile::V;
    using I = IntOf<V>;
    if (ties == Ties::kSplit) {
      tile.reduce(
          Sums<V>{kWithin16Bits}, uses<kUseInput>,
          [](auto& row, auto& element)
              MX_LAMBDA { return Several<V, 1>{element.input == row.best ? splat<V>(1) : V{}}; },
          [](auto& row, auto total) { row.count = total(0); });
    } else {
      tile.reduce(
          Earliest<I>{}, uses<kUseInput>,
          [](auto& row, auto& element) MX_LAMBDA {
            return element.input == row.best ? element.position : Earliest<I>::neutral();
          },
          [](auto& row, I position) { row.first = position; });
    }
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, const Row<V>& other) const {
    row.count.add(other.count);
    row.first = Earliest<IntOf<V>>::combine(row.first, other.first);
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    using V = typename Tile::V;
    if (ties != Ties::kSplit) return;
    if (tile.has(kRowValue)) {
      tile.load(kRowValue, [](auto& row, V initial) {
        row.count.add(initial == row.best ? splat<V>(1) : V{});
      });
    }
    tile.each([](auto& row) { row.gradient /= row.count.value(); });
  }

  template <class Tile>
  MX_INLINE void map(Tile& tile) const {
    using V = typename Tile::V;
    if (ties == Ties::kFirst) {
      tile.map(uses<0>, [](auto& row, auto& element) MX_LAMBDA {
        return element.position == row.first ? row.gradient : V{};
      });
      return;
    }
    // Like torch.amax, "split" gives a NaN slice a NaN gradient.
    tile.map(uses<kUseInput>, [splits = ties == Ties::kSplit](auto& row, auto& element) MX_LAMBDA {
      const V elsewhere = row.best == row.best ? V{} : splat<V>(splits ? kNaN<A> : A(0));
      return element.input == row.best ? row.gradient : elsewhere;
    });
  }
};

}  // namespace mxops
