// What the divergences and their gradients share: two softmaxes whose sums are already known.
#pragma once

#include "ops/online_softmax.h"

namespace mxops {

enum class DivergenceKind : int { kKullbackLeibler, kJensenShannon };

// The statistics that forward hands to backward. The sums are those of exp(z).
enum class NormalizerPlane : int { kPMaxval, kQMaxval, kPSum, kQSum, kIsEmpty };
inline constexpr int kNormalizerPlanes = int(NormalizerPlane::kIsEmpty) + 1;
// Kullback-Leibler: sum(P * (zp - zq)) and 0. Jensen-Shannon: KL(P|M) and KL(Q|M).
enum class CenterPlane : int { kP, kQ };
inline constexpr int kCenterPlanes = int(CenterPlane::kQ) + 1;

// Even for 16-bit gradients, since P and Q are subtracted.
inline constexpr Accuracy kDivergenceAccuracy = Accuracy::k32Eps;

// Exactly 0 where the two are equal, and NaN where either is 0.
template <class V>
MX_INLINE V log_of_ratio(V numerator, V denominator) {
  const V difference = numerator - denominator;
  const V smaller = difference > ScalarOf<V>(0) ? denominator : numerator;
  return times_sign_of(log_one_plus(magnitude(difference) / smaller), difference);
}

// M = p * P + q * Q. Each is rounded once, from double.
template <class A>
struct MixtureWeights {
  A p, q;
};

template <class V>
struct DistributionPair {
  using A = ScalarOf<V>;

  Exponent<V> exponent;  // of P
  V q_shift;
  V p_normalizer, q_normalizer;
  V log_sum_ratio;  // log(P / Q) - (zp - zq)
  V emptiness;

  MX_INLINE auto is_empty() const { return emptiness != A(0); }
  MX_INLINE Exponent<V> of_q() const { return exponent.with_shift(q_shift); }
  MX_INLINE V p(V x) const { return exponent.template exp<kDivergenceAccuracy>(x) * p_normalizer; }
  MX_INLINE V q(V y) const { return of_q().template exp<kDivergenceAccuracy>(y) * q_normalizer; }

  // All finite, also where a probability is 0.
  struct AgainstMixture {
    V p, q, log_p_over_m, log_q_over_m;
  };

  // One logarithm serves both sides. It is that of M over the larger, so it cannot overflow, and it
  // is exactly 0 where they are equal.
  MX_INLINE AgainstMixture against_mixture(V x, V y, MixtureWeights<A> weights) const {
    const V in_p = p(x), in_q = q(y);
    const V log_ratio = (exponent.finite_z(x) - of_q().finite_z(y)) + log_sum_ratio;
    const V tiny = splat<V>(kTwoTo<A, 2 - kExponentBias<A>>);
    const V high = larger(tiny, larger(in_p, in_q));
    const V m = fused_multiply_add(in_p, splat<V>(weights.p), in_q * weights.q);
    const V log_m_over_high = log_of_quotient(in_p == in_q ? high : larger(tiny, m), high);
    const V p_lead = larger(V{}, log_ratio);
    return {in_p, in_q, (log_ratio - p_lead) - log_m_over_high, -(p_lead + log_m_over_high)};
  }
};

template <class A>
struct PairSettings {
  Temperature<A> temperature;
  MixtureWeights<A> weights;

  // Fills in each row's DistributionPair, and skips the empty rows. Operands is the op's own.
  template <class Operands, class Tile>
  MX_INLINE void begin(Tile& tile) const {
    using V = typename Tile::V;
    const auto load = [&](NormalizerPlane plane, auto use) {
      tile.load(Operands::kNormalizers, use, int(plane));
    };
    temperature.begin(tile, Operands::kTemperatures);
    load(NormalizerPlane::kQMaxval, [](auto& row, V maxval) {
      row.exponent.set_maxval(maxval);
      row.q_shift = row.exponent.shift;
    });
    load(NormalizerPlane::kPMaxval, [](auto& row, V maxval) { row.exponent.set_maxval(maxval); });
    load(NormalizerPlane::kPSum, [](auto& row, V sum) {
      row.p_normalizer = A(1) / sum;
      row.log_sum_ratio = sum;  // until Q's is here
    });
    load(NormalizerPlane::kQSum, [](auto& row, V sum) {
      row.q_normalizer = A(1) / sum;
      row.log_sum_ratio = log_of_ratio(sum, row.log_sum_ratio);
    });
    load(NormalizerPlane::kIsEmpty, [](auto& row, V flag) { row.emptiness = flag; });
    tile.skip([](auto& row) { return row.is_empty(); });
  }
};

}  // namespace mxops
