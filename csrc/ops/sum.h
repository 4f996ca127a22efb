// sum, mean, nansum and the two norms, and the norms' gradients.
#pragma once

#include "ops/ranged_sum.h"

namespace mxops {

// Mirrored in torch_mxops/_ops/sum.py.
enum class SumKind : int { kSum, kMean, kNorm1, kNorm2, kNanSum };

// The state of a sum of elements, of their magnitudes, or of their squares.
template <class A, SumKind kind>
struct PowerSum : Op<A> {
  static constexpr bool kRereads = false;
  static constexpr int power = kind == SumKind::kNorm2 ? 2 : 1;
  int groups_per_fold;

  template <class V>
  struct Row {
    RangedSum<V, power> ranged;
  };

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    using V = typename Tile::V;
    scan_in_range(tile, [&](auto scale_of, auto extra) {
      tile.reduce(
          Sums<V>{groups_per_fold}, uses<extra | kUseInput>,
          [scale_of](auto& row, auto& element) MX_LAMBDA {
            const V x = element.input * scale_of(row);
            if (kind == SumKind::kNanSum) return Several<V, 1>{is_nan(x) ? V{} : x};
            return Several<V, 1>{power == 2 ? x * x : kind == SumKind::kNorm1 ? magnitude(x) : x};
          },
          [](auto& row, auto total) { row.ranged.sum = total(0); });
    });
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, const Row<V>& other) const {
    row.ranged.merge(other.ranged);
  }
};

// A mean is a kSum with a `count`, or with the divisor in kDivisor.
template <class A, SumKind kind>
struct Sum : PowerSum<A, kind> {
  WideSum<A> count;

  static Sum of(int groups_per_fold, int64_t count = 1) {
    return {{{}, groups_per_fold}, {A(count), A(count - int64_t(A(count)))}};
  }

  // One correction step leaves only the final rounding.
  template <class V>
  MX_INLINE V divided(const WideSum<V>& sum) const {
    const A inverse = 1 / count.high;
    const V guess = sum.high * inverse;
    const V remainder = Lanes<V>::strict_fma(guess, splat<V>(-count.high), sum.high) +
                        fused_multiply_add(guess, splat<V>(-count.low), sum.low);
    return is_finite(guess) ? fused_multiply_add(remainder, splat<V>(inverse), guess) : guess;
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    using V = typename Tile::V;
    if (tile.has(kDivisor)) {
      tile.load(kDivisor, [](auto& row, V divisor) {
        row.ranged.sum = {row.ranged.sum.value() / divisor, V{}};
      });
    }
    tile.store(kRowResult, [&](auto& row) {
      const auto& [sum, scale] = row.ranged;
      if (kind == SumKind::kNorm2) return Lanes<V>::sqrt(sum.value()) / scale;
      return (count.high == 1 ? sum.value() : divided(sum)) / scale;
    });
  }
};

// kRowValue holds the incoming gradient. The 2-norm is computed again rather than saved: the
// rounded result may have overflowed where the gradient does not.
template <class A>
struct NormGrad : PowerSum<A, SumKind::kNorm2> {
  static constexpr bool kHasMap = true, kRereads = true;
  int order;

  template <class V>
  struct Row : PowerSum<A, SumKind::kNorm2>::template Row<V> {
    V gradient, inverse;
  };

  MX_INLINE bool scans() const { return order == 2; }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    using V = typename Tile::V;
    tile.load(kRowValue, [&](auto& row, V gradient) {
      row.gradient = gradient;
      if (order == 2) {
        const V norm = Lanes<V>::sqrt(row.ranged.sum.value());
        row.inverse = norm == A(0) ? V{} : A(1) / norm;
      }
    });
  }

  template <class Tile>
  MX_INLINE void map(Tile& tile) const {
    using V = typename Tile::V;
    if (order == 2) {
      tile.map(uses<kUseInput>, [](auto& row, auto& element) MX_LAMBDA {
        return element.input * row.ranged.scale * row.inverse * row.gradient;
      });
    } else {
      tile.map(uses<kUseInput>, [](auto& row, auto& element) MX_LAMBDA {
        const V x = element.input;
        return x > A(0) ? row.gradient : x < A(0) ? -row.gradient : V{};
      });
    }
  }
};

struct IntSum : Op<int64_t> {
  static constexpr bool kRereads = false;

  template <class V>
  struct Row {
    V sum;
  };

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    using V = typename Tile::V;
    tile.reduce(
        IntegerSum<V>{}, uses<kUseInput>,
        [](auto&, auto& element) MX_LAMBDA { return element.input; },
        [](auto& row, V sum) { row.sum = sum; });
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, const Row<V>& other) const {
    row.sum += other.sum;
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    tile.store(kRowResult, [](auto& row) { return row.sum; });
  }
};

}  // namespace mxops
