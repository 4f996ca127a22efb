// Divergences between P = softmax(zp) and Q = softmax(zq), one value a row:
//
//   Kullback-Leibler  KL(P|Q) = sum(P * (zp - zq)) + log(sum(exp(zq)) / sum(exp(zp)))
//   Jensen-Shannon    beta * KL(P|M) + (1 - beta) * KL(Q|M),  M = beta * P + (1 - beta) * Q
//
// KlDivergence is two online softmaxes side by side. M needs their sums, so JsDivergence follows
// it.
#pragma once

#include "ops/distribution_pair.h"
#include "ops/ranged_sum.h"

namespace mxops {

struct KlDivergenceOperands {
  static constexpr ElementInput<0, Fill::kLowest> kP{};
  static constexpr ElementInput<1, Fill::kLowest> kQ{};
  static constexpr RowInput<2, kOptional> kTemperatures{};
  static constexpr RowOutput<3> kValue{};
  static constexpr RowOutput<4, kRequired, kNormalizerPlanes> kNormalizers{};
  static constexpr RowOutput<5, kRequired, kCenterPlanes> kCenters{};
  static constexpr auto kOperands = declare(kP, kQ, kTemperatures, kValue, kNormalizers, kCenters);
};

template <class A>
struct KlDivergence : Op<A>, KlDivergenceOperands {
  static constexpr Effort kEffort = kHeavy;
  static constexpr bool kRunsInRegisters = false;
  // The result's two terms may each be log(classes) times as large as it is.
  static constexpr Accuracy kSumAccuracy = Accuracy::k8Eps;

  Temperature<A> temperature;

  template <class V>
  struct Row : OnlineSoftmax<V> {  // of P
    OnlineSoftmax<V> q;
    RangedSum<V, 1> ranged;  // of lifted exp(zp) * (P's gap - Q's gap)
    IntOf<V> unsupported;    // not 0 if a class is possible under P alone
    IntOf<V> taking_part;    // not 0 if any position does; only counted where a sum is 0
  };

  template <class Tile>
  MX_INLINE void begin(Tile& tile) const {
    temperature.begin(tile, kTemperatures);
    tile.each([](auto& row) { row.q.exponent = row.exponent; });
  }

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    using V = typename Tile::V;
    scan_maxval(tile, kP, Ranking<A>::by_value());
    tile.template maximum<NaNs::kAnything>(kQ, Ranking<A>::by_value(), [](auto& row, V maxval) {
      row.q.maxval = maxval;
      row.q.exponent.set_maxval(maxval);
    });
    tile.reduce(
        SumsWithin<kSumAccuracy, V, 3>{}, reads<kVeryHeavy>(kP, kQ),
        [](auto& sums, const auto& row, V x, V y) MX_LAMBDA {
          auto& [p_sum, q_sum, moment] = sums.item;
          const Exponent<V> of_q = row.exponent.with_shift(row.q.exponent.shift);
          const V e = row.template lifted_exp<kDivergenceAccuracy>(x);
          const V difference = row.exponent.gap(x) - of_q.gap(y);
          p_sum += e;
          q_sum += of_q.template exp<kDivergenceAccuracy, kLift>(y);
          // Below this, e is 0. Where x is -inf, so is the difference, or it is NaN.
          const V lowest = row.exponent.from_log2 * (2 * kVanishingExponent<A, kLift>);
          moment = fused_multiply_add(e, number_at_least(difference, lowest), moment);
        },
        [](auto& row, auto totals) {
          row.sum = totals(0);
          row.q.sum = totals(1);
          row.ranged = {totals(2), splat<V>(1)};
          row.unsupported = IntOf<V>{};
        });
    if (tile.any([](auto& row) { return row.ranged.is_out_of_range(); })) scan_scaled(tile);
    if (tile.any([](auto& row) { return (row.sum.high == A(0)) | (row.q.sum.high == A(0)); })) {
      tile.count_taking_part([](auto& row, IntOf<V> count) { row.taking_part = count; });
    }
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, Row<V> other) const {
    const V p_maxval = larger(row.maxval, other.maxval);
    const V q_maxval = larger(row.q.maxval, other.q.maxval);
    raise_maxvals(row, p_maxval, q_maxval);
    raise_maxvals(other, p_maxval, q_maxval);
    row.add(other);
    row.q.add(other.q);
    row.ranged.merge(other.ranged);
    row.unsupported |= other.unsupported;
    row.taking_part |= other.taking_part;
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    using V = typename Tile::V;
    const auto store = [&](NormalizerPlane plane, auto value) {
      tile.store(kNormalizers, value, int(plane));
    };
    store(NormalizerPlane::kPMaxval, [](auto& row) { return row.maxval; });
    store(NormalizerPlane::kQMaxval, [](auto& row) { return row.q.maxval; });
    store(NormalizerPlane::kPSum, [](auto& row) { return row.sum.value() * row.kUnlifted; });
    store(NormalizerPlane::kQSum, [](auto& row) { return row.q.sum.value() * row.kUnlifted; });
    store(NormalizerPlane::kIsEmpty, [](auto& row) { return is_empty(row) ? splat<V>(1) : V{}; });
    tile.store(kCenters, [](auto& row) { return mean_difference(row); }, int(CenterPlane::kP));
    tile.store(kCenters, [](auto&) { return V{}; }, int(CenterPlane::kQ));
    tile.store(kValue, [](auto& row) {
      const V value = mean_difference(row) + log_of_ratio(row.q.sum.value(), row.sum.value());
      return is_empty(row) ? V{} : larger(V{}, value);
    });
  }

 private:
  // For rows whose moment is huge or not finite: Q is nearly or exactly 0 where P is not.
  template <class Tile>
  static MX_INLINE void scan_scaled(Tile& tile) {
    using V = typename Tile::V;
    tile.each([](auto& row) { row.ranged.scale = row.ranged.safe_scale(); });
    tile.reduce(
        SumAndCount<kSumAccuracy, V>{}, reads<kRare>(kP, kQ),
        [](auto& partial, const auto& row, V x, V y) MX_LAMBDA {
          const V scale = row.ranged.scale, unit = row.exponent.shrink * scale;
          const V difference = fused_multiply_add(x, unit, row.exponent.shift * scale) -
                               fused_multiply_add(y, unit, row.q.exponent.shift * scale);
          const V term = row.template lifted_exp<kDivergenceAccuracy>(x) * difference;
          const auto in_p = x != -kInfinity<A>, in_q = y != -kInfinity<A>;
          partial.sums(0) += in_p & in_q ? term : V{};
          partial.count += in_p & (in_q == 0) ? splat<IntOf<V>>(1) : IntOf<V>{};
        },
        [](auto& row, auto total) {
          row.ranged.sum.replace(row.ranged.scale != A(1), total.sums(0));
          row.unsupported = total.count;
        });
  }

  template <class V>
  static MX_INLINE void raise_maxvals(Row<V>& row, V p_maxval, V q_maxval) {
    // What the new maxima add to each difference of gaps.
    const auto change = [&](V scale) MX_LAMBDA {
      const auto scaled = [&](V maxval) MX_LAMBDA {
        return Exponent<V>::finite(maxval) * (row.exponent.shrink * scale);
      };
      return (scaled(row.maxval) - scaled(p_maxval)) - (scaled(row.q.maxval) - scaled(q_maxval));
    };
    const V down = splat<V>(RangedSum<V, 1>::kDown);
    row.ranged.rescale(magnitude(change(down)) > down * kTwoTo<A, 32> ? down : row.ranged.scale);
    row.ranged.sum.add(row.sum.value() * change(row.ranged.scale));
    row.raise_maxval(p_maxval).apply(row.ranged.sum);
    row.q.raise_maxval(q_maxval);
  }

  template <class V>
  static MX_INLINE auto is_empty(const Row<V>& row) {
    return (row.sum.high == A(0)) & (row.taking_part == 0);
  }

  // sum(P * (zp - zq)).
  template <class V>
  static MX_INLINE V mean_difference(const Row<V>& row) {
    const V mean_gap = row.ranged.sum.value() / row.sum.value();
    const V mean = mean_gap * row.exponent.to_z * row.ranged.inverse_scale();
    return is_empty(row) ? V{} : row.unsupported != 0 ? splat<V>(kInfinity<A>) : mean;
  }
};

struct JsDivergenceOperands {
  static constexpr ElementInput<0, Fill::kLowest> kP{};
  static constexpr ElementInput<1, Fill::kLowest> kQ{};
  static constexpr RowInput<2, kOptional> kTemperatures{};
  static constexpr RowInput<3, kRequired, kNormalizerPlanes> kNormalizers{};
  static constexpr RowOutput<4> kValue{};
  static constexpr RowOutput<5, kRequired, kCenterPlanes> kCenters{};
  static constexpr auto kOperands = declare(kP, kQ, kTemperatures, kNormalizers, kValue, kCenters);
};

template <class A>
struct JsDivergence : Op<A>, JsDivergenceOperands {
  static constexpr Effort kEffort = kHeavy;
  static constexpr bool kRunsInRegisters = false;

  PairSettings<A> settings;

  template <class V>
  struct Row : DistributionPair<V> {
    WideSum<V> p_from_mixture, q_from_mixture;  // KL(P|M) and KL(Q|M)
  };

  template <class Tile>
  MX_INLINE void begin(Tile& tile) const {
    settings.template begin<JsDivergenceOperands>(tile);
  }

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    using V = typename Tile::V;
    tile.reduce(
        SumsWithin<kDivergenceAccuracy, V, 2>{}, reads<kVeryHeavy>(kP, kQ),
        [weights = settings.weights](auto& sums, const auto& row, V x, V y) MX_LAMBDA {
          const auto at = row.against_mixture(x, y, weights);
          sums(0) = fused_multiply_add(at.p, at.log_p_over_m, sums(0));
          sums(1) = fused_multiply_add(at.q, at.log_q_over_m, sums(1));
        },
        [](auto& row, auto totals) {
          row.p_from_mixture = totals(0);
          row.q_from_mixture = totals(1);
        });
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, const Row<V>& other) const {
    row.p_from_mixture.add(other.p_from_mixture);
    row.q_from_mixture.add(other.q_from_mixture);
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    using V = typename Tile::V;
    tile.store(
        kCenters, [](auto& row) { return row.p_from_mixture.value(); }, int(CenterPlane::kP));
    tile.store(
        kCenters, [](auto& row) { return row.q_from_mixture.value(); }, int(CenterPlane::kQ));
    tile.store(kValue, [&](auto& row) {
      const V value = row.p_from_mixture.value() * settings.weights.p +
                      row.q_from_mixture.value() * settings.weights.q;
      return row.is_empty() ? V{} : larger(V{}, value);
    });
  }
};

}  // namespace mxops
