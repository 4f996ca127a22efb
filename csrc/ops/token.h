// The per-token functions: the online softmax, with an epilogue for each row. With p = softmax(z),
// t the target, w the class weights and s the label smoothing:
//
//   log_prob       z[t] - log(sum(exp(z)))
//   entropy        log(sum(exp(z))) - sum(p * z)
//   logsumexp      log(sum(exp(z))) + maxval / temperature
//   cross_entropy  -(1 - s) * w[t] * log_prob - s * mean(w * log(p))
//                  or, for class probabilities, -sum(w * ((1 - s) * probability + s / classes) *
//                  log(p))
#pragma once

#include "ops/target.h"

namespace mxops {

// Without shares only the target's weight is read, so the weights may have any dtype.
template <Shares shares>
struct TokenOperands {
  static constexpr ElementInput<0, Fill::kLowest> kX{};
  static constexpr ShareFactor<shares != Shares::kNone, 1, 1> kWeights{};
  static constexpr ShareFactor<shares == Shares::kWeightedProbabilities, 2, 2> kProbabilities{};
  static constexpr RowInput<3, kOptional> kTemperatures{};
  static constexpr RowInput<4, kOptional> kIndex{};
  static constexpr RowOutput<5, kOptional> kValue{};
  static constexpr RowOutput<6, kOptional> kEntropy{};
  static constexpr RowOutput<7, kRequired, kTokenPlanes> kStats{};
  static constexpr auto kOperands =
      declare(kX, kWeights, kProbabilities, kTemperatures, kIndex, kValue, kEntropy, kStats);
};

template <class A, Shares shares>
struct Token : Op<A>, TokenOperands<shares> {
  using Operands = TokenOperands<shares>;
  using Operands::kValue, Operands::kEntropy, Operands::kStats;
  using Operands::kX, Operands::kIndex;
  using Formats = TokenFormats<A, shares>;
  static constexpr bool kHasShares = shares != Shares::kNone;
  static constexpr Effort kEffort = kHeavy;
  static constexpr bool kRunsInRegisters = false;
  static constexpr Accuracy kAccuracy = Accuracy::k32Eps;

  TokenSettings<A> settings;

  template <class V>
  struct Row : OnlineSoftmax<V> {
    Target<V> target;
    WideSum<V> moment;     // entropy: sum of lifted exp(z) * z; otherwise of share * z
    WideSum<V> spread;     // sum of the shares
    IntOf<V> taking_part;  // not 0 if any position does
  };

  template <class Tile>
  MX_INLINE void begin(Tile& tile) const {
    settings.template begin<Operands>(tile);
  }

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    scan_maxval(tile, kX, Ranking<A>::by_value());
    // Only a target that is a maximum can be a near certainty.
    const auto is_confident = [](const auto& row) MX_LAMBDA {
      return (row.target.logit == row.maxval) & (row.target.position >= 0);
    };
    const bool has_confident = tile.any(is_confident);
    const bool has_entropy = !kHasShares && settings.has_entropy();
    if constexpr (!kHasShares) {
      if (has_entropy) scan_entropy(tile);
    }
    if (has_confident) {
      scan_exponentials_below_maxval<kAccuracy>(tile, kX, is_confident);
    } else if (!has_entropy) {
      scan_exponentials<kAccuracy>(tile, kX);
    }
    if constexpr (kHasShares) {
      scan_shares(tile);
    } else if (settings.kind == TokenKind::kLogSumExp) {
      tell_infinity_from_nan(tile);
    }
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, Row<V> other) const {
    const V maxval = larger_or_nan(row.maxval, other.maxval);
    raise_maxval(row, maxval);
    raise_maxval(other, maxval);
    row.add(other);
    if (!kHasShares && !settings.has_entropy()) return;
    row.moment.add(other.moment);
    row.moment.normalize();
    if constexpr (kHasShares) row.spread.add(other.spread);
    row.taking_part |= other.taking_part;
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    using V = typename Tile::V;
    const auto store_stat = [&](TokenPlane plane, auto value) {
      tile.store(kStats, value, int(plane));
    };
    const bool is_loss = settings.kind == TokenKind::kCrossEntropy;
    store_stat(TokenPlane::kMaxval, [](auto& row) { return row.maxval; });
    store_stat(TokenPlane::kExcess, [](auto& row) { return row.excess(); });
    store_stat(TokenPlane::kMoment, [&](auto& row) {
      return kHasShares ? row.spread.value() : settings.has_entropy() ? mean_z(row) : V{};
    });
    store_stat(TokenPlane::kWeight, [](auto& row) { return row.target.weight; });
    store_stat(TokenPlane::kLoss, [&](auto& row) { return is_loss ? loss(row) : V{}; });
    if (is_loss) {
      if (tile.has(kValue)) tile.store(kValue, [&](auto& row) { return loss(row); });
    } else if constexpr (!kHasShares) {
      if (tile.has(kIndex)) tile.store(kValue, [](auto& row) { return log_prob(row); });
      if (tile.has(kEntropy)) tile.store(kEntropy, [](auto& row) { return entropy(row); });
      if (settings.kind == TokenKind::kLogSumExp) {
        tile.store(kValue, [](auto& row) { return log_sum_exp(row); });
      }
    }
  }

 private:
  // exp(-kDepth) is 0. -z is summed in this unit and cut off there, so that -inf adds nothing.
  static constexpr A kDepth = kExponentBias<A> + 1;

  template <class Tile>
  static MX_INLINE void scan_entropy(Tile& tile) {
    using V = typename Tile::V;
    tile.reduce(
        SumsWithin<kAccuracy, V, 2>{}, reads<kHeavy>(kX),
        [](auto& sums, const auto& row, V x) MX_LAMBDA {
          auto& [sum, moment] = sums.item;
          const V e = row.template lifted_exp<kAccuracy>(x);
          sum += e;
          const V depth = row.exponent.gap(x) * (row.exponent.to_z * (-1 / kDepth));
          moment = fused_multiply_add(e, at_most_one(depth), moment);
        },
        [](auto& row, auto totals) {
          row.sum = totals(0);
          row.maxima = V{};
          row.moment = totals(1);
          row.moment.multiply(splat<V>(-kDepth));
        });
    // A row of -inf has no entropy (NaN); a row with nothing in it has entropy 0.
    if (tile.any([](auto& row) { return row.sum.high == A(0); })) {
      tile.count_taking_part([](auto& row, IntOf<V> count) { row.taking_part = count; });
    }
  }

  template <class Tile>
  MX_INLINE void scan_shares(Tile& tile) const {
    using V = typename Tile::V;
    tile.reduce(
        SumsWithin<kAccuracy, V, 2>{}, reads_with_shares<kLight, shares, Operands>(),
        [target_share = settings.target_share, class_share = settings.class_share](
            auto& sums, const auto& row, V x, auto... factors) MX_LAMBDA {
          auto& [moment, spread] = sums.item;
          const V share = share_of(splat<V>(target_share), splat<V>(class_share), factors...);
          const V more = fused_multiply_add(share, row.exponent.z(x), moment);
          moment = share == A(0) ? moment : more;
          spread += share;
        },
        [](auto& row, auto totals) {
          row.moment = totals(0);
          row.spread = totals(1);
        });
  }

  // Both spoil the sum, but logsumexp is +inf for the one and NaN for the other.
  template <class Tile>
  static MX_INLINE void tell_infinity_from_nan(Tile& tile) {
    if (!tile.any([](auto& row) { return is_nan(row.sum.high); })) return;
    tile.template maximum<NaNs::kPropagate>(kX, Ranking<A>::by_value(),
                                            [](auto& row, auto maxval) { row.maxval = maxval; });
  }

  template <class V>
  MX_INLINE void raise_maxval(Row<V>& row, V maxval) const {
    const V total = row.lifted_total();
    const Rescaling<V> rescaling = row.raise_maxval(maxval);
    if constexpr (kHasShares) {
      const V spread = row.spread.value();
      row.moment.add(spread == A(0) ? V{} : spread * rescaling.z);
    } else if (settings.has_entropy()) {
      row.moment.add(rescaling.power == A(0) ? V{} : total * rescaling.z);
      rescaling.apply(row.moment);
    }
  }

  template <class V>
  static MX_INLINE V mean_z(const Row<V>& row) {
    const V total = row.lifted_total();
    return total > A(0) ? row.moment.value() / total : V{};
  }

  template <class V>
  static MX_INLINE V log_prob(const Row<V>& row) {
    const V value = row.exponent.z(row.target.logit) - row.log_total();
    const V left_out = splat<V>(-kInfinity<A>);
    return row.target.is_ignored() ? V{} : row.target.is_left_out() ? left_out : value;
  }

  template <class V>
  static MX_INLINE V entropy(const Row<V>& row) {
    const auto is_empty = (row.lifted_total() == A(0)) & (row.taking_part == 0);
    return is_empty ? V{} : row.log_total() - mean_z(row);
  }

  template <class V>
  static MX_INLINE V log_sum_exp(const Row<V>& row) {
    const V scaled_maxval = row.maxval * row.exponent.slope();
    return is_finite(row.maxval) ? scaled_maxval + row.log_total() : scaled_maxval;
  }

  template <class V>
  MX_INLINE V loss(const Row<V>& row) const {
    const A share = settings.target_share;
    const bool has_target = share != 0 && shares != Shares::kWeightedProbabilities;
    V value = !has_target ? V{} : log_prob(row) * row.target.weight * -share;
    if constexpr (kHasShares) value += row.spread.value() * row.log_total() - row.moment.value();
    return row.target.is_ignored() ? V{} : value;
  }
};

}  // namespace mxops
