// The gradients of the per-token functions, from the statistics that forward saved. Every kind has
//
//   dz = exp(z) * (constant + linear * z) + at_target * [the target] + g * [the class's share]
//
// and dx = dz / temperature. The hot loop leaves the target out: its terms nearly cancel in a
// confident row, so it is worked out apart and written last.
#pragma once

#include "ops/target.h"

namespace mxops {

template <Shares shares>
struct TokenGradOperands {
  static constexpr ElementInput<0, Fill::kLowest> kX{};
  static constexpr ShareFactor<shares != Shares::kNone, 1, 2> kWeights{};
  static constexpr ShareFactor<shares == Shares::kWeightedProbabilities, 2, 3> kProbabilities{};
  static constexpr ElementOutput<1 + int(shares)> kDx{};  // after the factors that are read
  static constexpr RowInput<4, kOptional> kTemperatures{};
  static constexpr RowInput<5, kOptional> kIndex{};
  static constexpr RowInput<6, kRequired, kTokenPlanes> kStats{};
  static constexpr RowInput<7, kOptional> kDValue{};
  static constexpr RowInput<8, kOptional> kDEntropy{};
  static constexpr RowInput<9, kOptional> kDivisor{};  // of kDValue: a mean loss's total weight
  static constexpr RowOutput<10, kOptional> kDTemperature{};
  static constexpr auto kOperands =
      declare(kX, kWeights, kProbabilities, kDx, kTemperatures, kIndex, kStats, kDValue, kDEntropy,
              kDivisor, kDTemperature);
};

template <class A, Shares shares>
struct TokenGrad : Op<A>, TokenGradOperands<shares> {
  using Operands = TokenGradOperands<shares>;
  using Operands::kDValue, Operands::kDEntropy, Operands::kDivisor, Operands::kDTemperature;
  using Operands::kX, Operands::kDx, Operands::kIndex, Operands::kStats;
  static constexpr bool kHasShares = shares != Shares::kNone;
  // The output layer has float32 logits, and on a GPU multiplies their gradient in 16 bits.
  using Formats = std::conditional_t<sizeof(A) == 4 && !kHasShares,
                                     FormatList<Format<Half>, Format<BFloat16>, Format<float, Half>,
                                                Format<float, BFloat16>, Format<float>>,
                                     TokenFormats<A, shares>>;
  static constexpr bool kRunsInRegisters = false;

  TokenSettings<A> settings;
  bool wants_temperature_gradient;

  template <class V>
  struct Row {
    Exponent<V> exponent;
    Target<V> target;
    V maxval, excess, saved_moment, dvalue;
    V constant, linear, at_target;
    V target_share, class_share;  // the settings', times the incoming gradient
    V target_dz;
    WideSum<V> moment;  // sum of dz * z, less the target's own term
  };

  MX_INLINE bool scans() const { return wants_temperature_gradient; }

  template <class Tile>
  MX_INLINE void begin(Tile& tile) const {
    using V = typename Tile::V;
    const auto load_stat = [&](TokenPlane plane, auto use) { tile.load(kStats, use, int(plane)); };
    settings.template begin<Operands>(tile);
    load_stat(TokenPlane::kMaxval, [](auto& row, V v) { row.exponent.set_maxval(row.maxval = v); });
    load_stat(TokenPlane::kExcess, [](auto& row, V v) { row.excess = v; });
    load_stat(TokenPlane::kMoment, [](auto& row, V v) { row.saved_moment = v; });
    if (tile.has(kDEntropy)) {
      tile.load(kDEntropy, [](auto& row, V dentropy) {
        row.linear = -dentropy / (row.excess + A(1));
        row.constant = -row.linear * row.saved_moment;
      });
    }
    if (tile.has(kDValue)) {
      tile.load(kDValue, [](auto& row, V dvalue) { row.dvalue = dvalue; });
      if (tile.has(kDivisor)) tile.load(kDivisor, [](auto& row, V total) { row.dvalue /= total; });
    }
    tile.each([&](auto& row) { add_value_gradient(row, tile.has(kIndex)); });
    if (!tile.has(kIndex)) {
      tile.skip([](auto& row) { return is_empty(row); });
    } else if (!tile.has(kDEntropy)) {
      tile.skip([](auto& row) { return row.target.is_left_out(); });
    }
  }

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    using V = typename Tile::V;
    tile.reduce(
        SumsWithin<Accuracy::k32Eps, V>{}, reads_with_shares<kRare, shares, Operands>(),
        [](auto& sums, const auto& row, V x, auto... w) MX_LAMBDA {
          const V z = row.exponent.z(x);
          sums(0) += z == -kInfinity<A> ? V{} : dz<Accuracy::k32Eps, true>(row, x, w...) * z;
        },
        [](auto& row, auto totals) { row.moment = totals(0); });
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, const Row<V>& other) const {
    row.moment.add(other.moment);
  }

  // dT = -sum(dz * x / T) / T. Only logsumexp's dz does not sum to 0, so only it needs the maxval.
  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    using V = typename Tile::V;
    if (!wants_temperature_gradient) return;
    tile.store(kDTemperature, [&](auto& row) {
      const V slope = row.exponent.slope(), z = row.exponent.z(row.target.logit);
      V rest = (row.target.position < 0) | (z == -kInfinity<A>) ? V{} : row.at_target * z;
      if (settings.kind == TokenKind::kLogSumExp) rest = row.dvalue * (row.maxval * slope);
      return is_empty(row) ? V{} : -(row.moment.value() + rest) * slope;
    });
  }

  template <class Tile>
  MX_INLINE void map(Tile& tile) const {
    if constexpr (kHasShares) {
      write_gradient<false>(tile);
    } else {
      tile.has(kDEntropy) ? write_gradient<true>(tile) : write_gradient<false>(tile);
    }
    if (!tile.has(kIndex)) return;
    tile.scatter(
        kDx, [](auto& row) { return row.target.position; },
        [](auto& row) { return row.target_dz * row.exponent.slope(); });
  }

 private:
  template <class V>
  static MX_INLINE auto is_empty(const Row<V>& row) {
    return row.excess == A(-1);
  }

  // All but the target's own term. `w` is the factors of the share, if any.
  template <Accuracy accuracy, bool kHasLinear, class V, class... Weight>
  static MX_INLINE V dz(const Row<V>& row, V x, Weight... w) {
    const V e = row.exponent.template exp<accuracy>(x);
    const V coefficient =
        kHasLinear ? fused_multiply_add(row.exponent.finite_z(x), row.linear, row.constant)
                   : row.constant;
    if constexpr (kHasShares) {
      return fused_multiply_add(e, coefficient, share_of(row.target_share, row.class_share, w...));
    } else {
      return e * coefficient;
    }
  }

  template <class V>
  MX_INLINE void add_value_gradient(Row<V>& row, bool has_index) const {
    const V inverse_total = A(1) / (row.excess + A(1));
    if (settings.kind == TokenKind::kLogSumExp) {
      row.constant = row.dvalue * inverse_total;
      return;
    }
    const V dlog_prob = settings.kind == TokenKind::kCrossEntropy ? -row.dvalue : row.dvalue;
    V g = dlog_prob;
    if (has_index) g = row.target.position < 0 ? V{} : g;
    const V x = row.target.logit;
    row.at_target = g * row.target.weight * settings.target_share;
    V others;  // the target's terms that do not come from at_target
    if constexpr (kHasShares) {
      row.target_share = g * settings.target_share;
      row.class_share = g * settings.class_share;
      row.constant = -g * row.saved_moment * inverse_total;
      others = dz<Accuracy::k32Eps, false>(row, x, row.target.weight);
    } else {
      others = dz<Accuracy::k32Eps, true>(row, x);
    }
    row.constant -= row.at_target * inverse_total;
    // 1 - p, without subtracting from 1 where p may be close to it.
    const V e = row.exponent.template exp<Accuracy::k32Eps>(x);
    const V complement = (row.excess + (A(1) - e)) * inverse_total;
    row.target_dz = fused_multiply_add(row.at_target, complement, others);
  }

  template <bool kHasLinear, class Tile>
  static MX_INLINE void write_gradient(Tile& tile) {
    using V = typename Tile::V;
    // A share is subtracted from p, so its rounding can show even in 16 bits.
    constexpr bool is_coarse = kIs16BitFloat<typename Tile::Output> && !kHasShares;
    tile.map(reads_with_shares<kHeavy, shares, Operands>(), writes(kDx),
             [](const auto& row, V x, auto... w) MX_LAMBDA {
               constexpr Accuracy accuracy = is_coarse ? Accuracy::k16Bit : Accuracy::k32Eps;
               return dz<accuracy, kHasLinear>(row, x, w...) * row.exponent.slope();
             });
  }
};

}  // namespace mxops
