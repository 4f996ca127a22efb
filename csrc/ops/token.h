// log_prob, entropy, logsumexp and cross_entropy: the softmax state with a per-row epilogue.
#pragma once

#include "ops/token_base.h"

namespace mxops {

template <class A, bool kSmooth>
struct Token : TokenOp<A, kSmooth> {
  template <class V>
  struct Row : ExpState<V> {
    Target<V> target;
    WideSum<V> moment;  // entropy: sum of lifted exp(z) * z; smoothing: sum of weight * z
    WideSum<V> spread;  // smoothing: sum of weight
    IntOf<V> occupied;  // whether any position takes part
  };

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    using V = typename Tile::V;
    scan_top(tile, 1);
    if (!kSmooth && this->has_entropy()) {
      scan_entropy(tile);
    } else {
      scan_exponentials(tile, uses<kUseInput | kBusy>, kWithin32Eps);
    }
    if constexpr (kSmooth) {
      tile.reduce(
          Sums<V, 2>{kWithin32Eps}, uses<kUseInput | kUseSecond>,
          [share = this->class_share](auto& row, auto& element) MX_LAMBDA {
            const V w = element.second * share;
            return Several<V, 2>{w * row.exponent.gap(element.input) * row.exponent.to_z, w};
          },
          [](auto& row, auto total) {
            row.moment = total(0);
            row.spread = total(1);
          });
    } else if (this->kind == TokenKind::kLogSumExp &&
               tile.any([](auto& row) { return is_nan(row.sum.high); })) {
      // Both +inf and NaN spoil the sum, and logsumexp must tell them apart.
      tile.reduce(
          LargestOrNaN<V>{}, uses<kUseInput | kRare>,
          [](auto&, auto& element) MX_LAMBDA { return element.input; },
          [](auto& row, V top) { row.top = top; });
    }
  }

  template <class Tile>
  MX_INLINE void scan_entropy(Tile& tile) const {
    using V = typename Tile::V;
    tile.reduce(
        Sums<V, 2>{kWithin32Eps}, uses<kUseInput | kBusy>,
        [](auto& row, auto& element) MX_LAMBDA {
          const V gap = row.exponent.template clamp<kLift>(row.exponent.gap(element.input));
          const V e = row.exponent.template exp_of_clamped<kLift>(gap);
          return Several<V, 2>{e, e * (gap * row.exponent.to_z)};
        },
        [](auto& row, auto total) {
          row.sum = total(0);
          row.moment = total(1);
        });
    // A row of -inf has no entropy (NaN); a row with nothing in it has entropy 0.
    if (tile.any([](auto& row) { return row.sum.high == A(0); })) {
      tile.occupancy([](auto& row, IntOf<V> occupied) { row.occupied = occupied; });
    }
  }

  template <class V>
  MX_INLINE void raise_top(Row<V>& row, V top) const {
    const V sum = row.sum.value();
    const auto rebase = row.raise_top(top);
    if constexpr (kSmooth) {
      row.moment.add(row.spread.value() * rebase.gap * row.exponent.to_z);
    } else {
      row.moment.add(sum * (rebase.clamped * row.exponent.to_z));
      rebase.apply(row.moment);
    }
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, Row<V> other) const {
    const V top = larger_or_nan(row.top, other.top);
    raise_top(row, top);
    raise_top(other, top);
    row.add(other);
    row.moment.add(other.moment);
    row.moment.normalise();
    if constexpr (kSmooth) row.spread.add(other.spread);
    row.occupied |= other.occupied;
  }

  template <class V>
  static MX_INLINE V log_prob(const Row<V>& row) {
    const V value = row.exponent.gap(row.target.logit) * row.exponent.to_z - row.log_sum();
    return row.target.ignored() ? V{} : row.target.left_out() ? splat<V>(-kInfinity<A>) : value;
  }

  template <class V>
  static MX_INLINE V entropy(const Row<V>& row) {
    const V value = row.log_sum() - row.moment.value() / row.sum.value();
    return (row.sum.high == A(0)) & (row.occupied == 0) ? V{} : value;
  }

  template <class V>
  static MX_INLINE V log_sum_exp(const Row<V>& row) {
    const V top = row.top * row.exponent.slope();
    return is_finite(row.top) ? top + row.log_sum() : top;
  }

  template <class V>
  MX_INLINE V loss(const Row<V>& row) const {
    V value =
        this->target_share == 0 ? V{} : log_prob(row) * row.target.weight * -this->target_share;
    if constexpr (kSmooth) value += row.spread.value() * row.log_sum() - row.moment.value();
    return row.target.ignored() ? V{} : value;
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    using V = typename Tile::V;
    const TokenKind kind = this->kind;
    const auto store_stat = [&](int plane, auto value) { tile.store(kStats, value, plane); };
    store_stat(kTopPlane, [](auto& row) { return row.top; });
    store_stat(kSumPlane, [](auto& row) { return row.sum.value() * row.kUnlift; });
    store_stat(kMomentPlane, [](auto& row) {
      if constexpr (kSmooth) return row.spread.value();
      return row.sum.high > A(0) ? row.moment.value() / row.sum.value() : V{};
    });
    const bool is_loss = kind == TokenKind::kCrossEntropy;
    store_stat(kWeightPlane, [](auto& row) { return row.target.weight; });
    store_stat(kLossPlane, [&](auto& row) { return is_loss ? loss(row) : V{}; });
    if (is_loss) {
      if (tile.has(kRowValue)) tile.store(kRowValue, [&](auto& row) { return loss(row); });
    } else if constexpr (!kSmooth) {
      if (tile.has(kIndex)) tile.store(kRowValue, [](auto& row) { return log_prob(row); });
      if (this->has_entropy()) tile.store(kRowSecond, [](auto& row) { return entropy(row); });
      if (kind == TokenKind::kLogSumExp) {
        tile.store(kRowValue, [](auto& row) { return log_sum_exp(row); });
      }
    }
  }
};

}  // namespace mxops
