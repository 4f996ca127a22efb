// A sum that survives overflow and underflow: a chunk whose total leaves the safe range is summed
// again with its elements scaled by a power of two.
#pragma once

#include "ops/op.h"

namespace mxops {

// Holds the sum of (element * scale)^power.
template <class V, int power>
struct RangedSum {
  using A = ScalarOf<V>;
  static constexpr bool kDouble = sizeof(A) == 8;
  // These leave room for 2^31 (float) or 2^63 (double) terms and merges.
  static constexpr A kCeiling = kTwoTo < A, kDouble ? 900 : 80 > ;
  static constexpr A kDown = kTwoTo < A, power == 1 ? -80 : kDouble ? -560 : -82 > ;
  static constexpr A kUp = kTwoTo < A, kDouble ? 600 : 86 > ;

  WideSum<V> sum;
  V scale;

  // Plain sums lose nothing to underflow; squares do.
  MX_INLINE auto is_out_of_range() const {
    const V size = magnitude(sum.high);
    return ((size <= kCeiling) & (size >= (power == 2 ? 1 / kCeiling : 0))) == 0;
  }

  MX_INLINE V safe_scale() const {
    return is_out_of_range() ? (magnitude(sum.high) < A(1) ? splat<V>(kUp) : splat<V>(kDown))
                             : scale;
  }

  MX_INLINE void rescale(V smaller) {
    const V ratio = smaller / scale;
    MX_UNROLL for (int i = 0; i < power; ++i) sum.multiply(ratio);
    scale = smaller;
  }

  MX_INLINE void merge(RangedSum other) {
    const V common = scale < other.scale ? scale : other.scale;
    rescale(common);
    other.rescale(common);
    sum.add(other.sum);
    sum.normalise();
  }
};

// Runs pass(scale_of, extra uses), which sets row.ranged.sum, a second time if need be.
template <class Tile, class Pass>
MX_INLINE void scan_in_range(Tile& tile, Pass pass) {
  using V = typename Tile::V;
  tile.each([](auto& row) { row.ranged.scale = splat<V>(1); });
  pass([](auto&) MX_LAMBDA { return ScalarOf<V>(1); }, uses<0>);
  if (!tile.any([](auto& row) { return row.ranged.is_out_of_range(); })) return;
  tile.each([](auto& row) { row.ranged.scale = row.ranged.safe_scale(); });
  pass([](auto& row) MX_LAMBDA { return row.ranged.scale; }, uses<kRare>);
}

}  // namespace mxops
