// softmax, softmin and log_softmax.
#pragma once

#include "ops/exponent.h"

namespace mxops {

template <class A, bool kLog>
struct Softmax : Op<A> {
  static constexpr bool kHasMap = true, kRunsInRegisters = !kLog;
  Temperature<A> temperature;
  int groups_per_fold;

  template <class V>
  struct Row : ExpState<V> {
    V normaliser;
  };

  template <class Tile>
  MX_INLINE void begin(Tile& tile) const {
    temperature.begin(tile);
  }

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    using V = typename Tile::V;
    scan_top(tile, temperature.sign);
    if constexpr (kLog) {
      // The top entry is -log1p(sum of the others), so the others are summed without it.
      tile.reduce(
          Sums<V, 2>{groups_per_fold}, uses<kUseInput | kBusy>,
          [](auto& row, auto& element) MX_LAMBDA {
            const V gap = row.exponent.gap(element.input);
            const V e = row.exponent.template exp<kLift>(gap);
            return Several<V, 2>{gap == A(0) ? V{} : e, gap == A(0) ? splat<V>(1) : V{}};
          },
          [](auto& row, auto total) {
            row.sum = total(0);
            row.ties = total(1).high;
          });
    } else {
      scan_exponentials(tile, uses<kUseInput | kSetStash | kBusy>, groups_per_fold);
    }
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, Row<V> other) const {
    const V top = larger(row.top, other.top);
    row.raise_top(top);
    other.raise_top(top);
    row.add(other);
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    tile.each([](auto& row) { row.normaliser = kLog ? -row.log_sum() : A(1) / row.sum.value(); });
  }

  template <class Tile>
  MX_INLINE void map(Tile& tile) const {
    if constexpr (kLog) {
      tile.map(uses<kUseInput>, [](auto& row, auto& element) MX_LAMBDA {
        return fused_multiply_add(row.exponent.gap(element.input), row.exponent.to_z,
                                  row.normaliser);
      });
    } else if (tile.keeps_stash()) {
      tile.map(uses<kUseStash>,
               [](auto& row, auto& element) MX_LAMBDA { return element.stash * row.normaliser; });
    } else {
      tile.map(uses<kUseInput>, [](auto& row, auto& element) MX_LAMBDA {
        return row.exponent.template exp<kLift>(row.exponent.gap(element.input)) * row.normaliser;
      });
    }
  }
};

}  // namespace mxops
