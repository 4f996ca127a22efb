// sum, mean, nansum, the 1-norm and the 2-norm, and the norms' gradients.
#pragma once

#include "ops/ranged_sum.h"

namespace mxops {

enum class SumKind : int { kSum, kMean, kNorm1, kNorm2, kNanSum };

// Sets row.ranged to the sum of the chunk's elements, of their magnitudes or of their squares.
template <SumKind kind, int roundings, class Tile, class Input>
MX_INLINE void scan_powers(Tile& tile, Input input) {
  using V = typename Tile::V;
  const auto add = [](V sum, V x) MX_LAMBDA {
    if constexpr (kind == SumKind::kNorm2) return fused_multiply_add(x, x, sum);
    if constexpr (kind == SumKind::kNorm1) return sum + magnitude(x);
    if constexpr (kind == SumKind::kNanSum) return is_nan(x) ? sum : sum + x;
    if constexpr (kind == SumKind::kSum) return sum + x;
  };
  tile.reduce(
      Sums<V, 1, roundings>{}, reads(input),
      [add](auto& sums, const auto&, V x) MX_LAMBDA { sums(0) = add(sums(0), x); },
      [](auto& row, auto totals) { row.ranged.sum = totals(0); });
  keep_in_range<roundings>(
      tile, [add](const auto&, V scale, V x) MX_LAMBDA { return add(V{}, x * scale); }, input);
}

struct SumOperands {
  static constexpr ElementInput<0, Fill::kZero> kX{};
  static constexpr RowInput<1, kOptional> kDivisor{};
  static constexpr RowOutput<2> kResult{};
  static constexpr auto kOperands = declare(kX, kDivisor, kResult);
};

// A mean is a kSum with a `count`, or with kDivisor.
template <class A, SumKind kind, Accuracy accuracy>
struct Sum : Op<A>, SumOperands {
  static constexpr bool kRereads = false;
  static constexpr bool kRunsInRegisters = kind != SumKind::kNanSum;
  static constexpr bool kSquares = kind == SumKind::kNorm2;
  // The root halves the error, which pays for rounding the squares and for one more addition.
  static constexpr int kRoundings = kRoundingsWithin<accuracy> + kSquares;

  WideSum<A> count;

  static Sum dividing_by(int64_t count) {
    return {{}, {}, {A(count), A(count - int64_t(A(count)))}};
  }

  template <class V>
  struct Row {
    RangedSum<V, kSquares ? 2 : 1> ranged;
  };

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    scan_powers<kind, kRoundings>(tile, kX);
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, const Row<V>& other) const {
    row.ranged.merge(other.ranged);
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    using V = typename Tile::V;
    if (kind == SumKind::kSum && tile.has(kDivisor)) {
      tile.load(kDivisor, [](auto& row, V divisor) {
        row.ranged.sum = {row.ranged.sum.value() / divisor, V{}};
      });
    }
    tile.store(kResult, [&](auto& row) {
      return scaled_result(row.ranged.sum) * row.ranged.inverse_scale();
    });
  }

 private:
  template <class V>
  MX_INLINE V scaled_result(const WideSum<V>& sum) const {
    if constexpr (kSquares) return Lanes<V>::sqrt(sum.value());
    if (kind != SumKind::kSum || count.high == 1) return sum.value();
    // One correction step leaves only the final rounding.
    const A inverse = 1 / count.high;
    const V guess = sum.high * inverse;
    const V remainder = Lanes<V>::strict_fma(guess, splat<V>(-count.high), sum.high) +
                        fused_multiply_add(guess, splat<V>(-count.low), sum.low);
    return is_finite(guess) ? fused_multiply_add(remainder, splat<V>(inverse), guess) : guess;
  }
};

struct NormGradOperands {
  static constexpr ElementInput<0, Fill::kZero> kX{};
  static constexpr ElementOutput<1> kDx{};
  static constexpr RowInput<2> kDy{};
  static constexpr auto kOperands = declare(kX, kDx, kDy);
};

// dx = dy * sign(x) for the 1-norm, and dy * x / norm for the 2-norm. That norm is computed again
// rather than saved: the rounded result may have overflowed where the gradient does not.
template <class A>
struct NormGrad : Op<A>, NormGradOperands {
  SumKind kind;

  template <class V>
  struct Row {
    RangedSum<V, 2> ranged;
    V dy, inverse_norm;
    V slope;  // their product

    // Whether dy / norm has left the normal range, so that x must take its factors one by one.
    MX_INLINE auto needs_steps() const {
      const V size = magnitude(slope);
      const auto is_normal = (size >= kTwoTo<A, 1 - kExponentBias<A>>)&(size <= kLargest<A>);
      return (ranged.scale != A(1)) | ((is_normal | (dy == A(0))) == 0);
    }
  };

  MX_INLINE bool scans() const { return kind == SumKind::kNorm2; }

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    scan_powers<SumKind::kNorm2, kRoundingsWithin<Accuracy::k32Eps>>(tile, kX);
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, const Row<V>& other) const {
    row.ranged.merge(other.ranged);
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    using V = typename Tile::V;
    tile.load(kDy, [](auto& row, V dy) { row.dy = dy; });
    if (kind != SumKind::kNorm2) return;
    tile.each([](auto& row) {
      const V norm = Lanes<V>::sqrt(row.ranged.sum.value());
      row.inverse_norm = norm == A(0) ? V{} : A(1) / norm;
      row.slope = row.dy * row.inverse_norm;
    });
  }

  template <class Tile>
  MX_INLINE void map(Tile& tile) const {
    using V = typename Tile::V;
    if (kind != SumKind::kNorm2) {
      tile.map(reads(kX), writes(kDx), [](const auto& row, V x) MX_LAMBDA {
        return magnitude(x) > A(0) ? times_sign_of(row.dy, x) : V{};
      });
    } else if (tile.any([](auto& row) { return row.needs_steps(); })) {
      tile.map(reads<kRare>(kX), writes(kDx), [](const auto& row, V x) MX_LAMBDA {
        return row.needs_steps() ? x * row.ranged.scale * row.inverse_norm * row.dy : x * row.slope;
      });
    } else {
      tile.map(reads(kX), writes(kDx),
               [](const auto& row, V x) MX_LAMBDA { return x * row.slope; });
    }
  }
};

struct IntSum : Op<int64_t> {
  using Formats = FormatList<Format<uint8_t>, Format<int8_t>, Format<int16_t>, Format<int32_t>,
                             Format<int64_t>>;
  static constexpr bool kRereads = false;

  static constexpr ElementInput<0, Fill::kZero> kX{};
  static constexpr RowOutput<1> kResult{};
  static constexpr auto kOperands = declare(kX, kResult);

  template <class V>
  struct Row {
    V sum;
  };

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    using V = typename Tile::V;
    tile.reduce(
        IntegerSum<V>{}, reads(kX),
        [](V& sum, const auto&, V x) MX_LAMBDA { sum = IntegerSum<V>::combine(sum, x); },
        [](auto& row, V sum) { row.sum = sum; });
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, const Row<V>& other) const {
    IntegerSum<V>::merge(row.sum, other.sum);
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    tile.store(kResult, [](auto& row) { return row.sum; });
  }
};

}  // namespace mxops
