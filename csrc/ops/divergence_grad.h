// The gradients of the divergences, from the statistics that forward saved:
//
//   Kullback-Leibler  dzp = P * (zp - zq - center)              dzq = Q - P
//   Jensen-Shannon    dzp = beta * P * (log(P / M) - KL(P|M))   dzq likewise, with 1 - beta
//
// each times the incoming gradient, and dx = dz / temperature.
#pragma once

#include "ops/distribution_pair.h"

namespace mxops {

struct DivergenceGradOperands {
  static constexpr ElementInput<0, Fill::kLowest> kP{};
  static constexpr ElementInput<1, Fill::kLowest> kQ{};
  static constexpr ElementOutput<2, Fill::kZero, kOptional> kDp{};
  static constexpr ElementOutput<3, Fill::kZero, kOptional> kDq{};
  static constexpr RowInput<4, kOptional> kTemperatures{};
  static constexpr RowInput<5, kRequired, kNormalizerPlanes> kNormalizers{};
  static constexpr RowInput<6, kRequired, kCenterPlanes> kCenters{};
  static constexpr RowInput<7> kDValue{};
  static constexpr RowOutput<8, kOptional> kDTemperature{};
  static constexpr auto kOperands =
      declare(kP, kQ, kDp, kDq, kTemperatures, kNormalizers, kCenters, kDValue, kDTemperature);
};

template <class A, DivergenceKind kind>
struct DivergenceGrad : Op<A>, DivergenceGradOperands {
  static constexpr bool kRunsInRegisters = false;

  PairSettings<A> settings;
  bool wants_temperature_gradient;

  template <class V>
  struct Row : DistributionPair<V> {
    V p_center, q_center, dvalue;
    WideSum<V> moment;  // sum of dz * z, on both sides
  };

  MX_INLINE bool scans() const { return wants_temperature_gradient; }

  template <class Tile>
  MX_INLINE void begin(Tile& tile) const {
    using V = typename Tile::V;
    settings.template begin<DivergenceGradOperands>(tile);
    tile.load(kCenters, [](auto& row, V center) { row.p_center = center; }, int(CenterPlane::kP));
    tile.load(kCenters, [](auto& row, V center) { row.q_center = center; }, int(CenterPlane::kQ));
    tile.load(kDValue, [](auto& row, V dvalue) { row.dvalue = dvalue; });
  }

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    using V = typename Tile::V;
    tile.reduce(
        SumsWithin<kDivergenceAccuracy, V>{}, reads<kRare>(kP, kQ),
        [weights = settings.weights](auto& sums, const auto& row, V x, V y) MX_LAMBDA {
          const auto term = [](V dz, V z) MX_LAMBDA { return dz == A(0) ? V{} : dz * z; };
          const Slopes<V> dz = slopes(row, x, y, weights);
          sums(0) += term(dz.p, row.exponent.z(x)) + term(dz.q, row.of_q().z(y));
        },
        [](auto& row, auto totals) { row.moment = totals(0); });
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, const Row<V>& other) const {
    row.moment.add(other.moment);
  }

  // Each dz sums to 0, so z can stand in for x / temperature.
  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    using V = typename Tile::V;
    if (!wants_temperature_gradient) return;
    tile.store(kDTemperature, [](auto& row) {
      return row.is_empty() ? V{} : -row.moment.value() * row.dvalue * row.exponent.slope();
    });
  }

  // A pass for each gradient, since usually only one is wanted.
  template <class Tile>
  MX_INLINE void map(Tile& tile) const {
    using V = typename Tile::V;
    const auto write = [&](auto output) {
      tile.map(reads<kVeryHeavy>(kP, kQ), writes(output),
               [weights = settings.weights](const auto& row, V x, V y) MX_LAMBDA {
                 const Slopes<V> dz = slopes(row, x, y, weights);
                 const V wanted = decltype(output)::kSlot == kDp.kSlot ? dz.p : dz.q;
                 return wanted * row.dvalue * row.exponent.slope();
               });
    };
    if (tile.has(kDp)) write(kDp);
    if (tile.has(kDq)) write(kDq);
  }

 private:
  // The value's derivatives by zp and zq.
  template <class V>
  struct Slopes {
    V p, q;
  };

  template <class V>
  static MX_INLINE Slopes<V> slopes(const Row<V>& row, V x, V y, MixtureWeights<A> weights) {
    if constexpr (kind == DivergenceKind::kKullbackLeibler) {
      const V p = row.p(x);
      const V difference = row.exponent.gap(x) - row.of_q().gap(y);
      const V centered = fused_multiply_add(difference, row.exponent.to_z, -row.p_center);
      return {p == A(0) ? V{} : p * centered, row.q(y) - p};
    } else {
      const auto at = row.against_mixture(x, y, weights);
      return {at.p * weights.p * (at.log_p_over_m - row.p_center),
              at.q * weights.q * (at.log_q_over_m - row.q_center)};
    }
  }
};

}  // namespace mxops
