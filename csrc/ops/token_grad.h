// The gradients of the per-token functions, from the statistics that forward saved.
#pragma once

#include "ops/token_base.h"

namespace mxops {

// Every kind has the gradient
//   dz = exp(z) * (flat + tilt * z) + at_target * [j is the target] + spread * weight.
// kRowValue and kRowSecond hold the incoming gradients of forward's results in those slots.
template <class A, bool kSmooth>
struct TokenGrad : TokenOp<A, kSmooth> {
  static constexpr bool kHasMap = true;
  bool wants_temperature_gradient;

  template <class V>
  struct Row {
    Exponent<V> exponent;
    Target<V> target;
    V top, sum, mean, gradient;
    V flat, tilt, at_target, spread;
    WideSum<V> moment;  // sum of dz * z
  };

  MX_INLINE bool scans() const { return wants_temperature_gradient; }

  template <class Tile>
  MX_INLINE void begin(Tile& tile) const {
    using V = typename Tile::V;
    TokenOp<A, kSmooth>::begin(tile, /*needs_logit=*/false);
    tile.load(kStats, [](auto& row, V top) { row.exponent.set_top(row.top = top); }, kTopPlane);
    tile.load(kStats, [](auto& row, V sum) { row.sum = sum; }, kSumPlane);
    tile.load(kStats, [](auto& row, V mean) { row.mean = mean; }, kMomentPlane);
    if (tile.has(kRowValue)) {
      tile.load(kRowValue, [](auto& row, V g) { row.gradient = g; });
      if (tile.has(kDivisor))
        tile.load(kDivisor, [](auto& row, V total) { row.gradient /= total; });
      tile.each([&](auto& row) { add_value_gradient(row); });
    }
    if (tile.has(kRowSecond)) {
      tile.load(kRowSecond, [](auto& row, V g) {
        row.tilt = -g / row.sum;
        row.flat -= row.tilt * row.mean;
      });
    }
    if (!tile.has(kIndex)) {
      tile.skip([](auto& row) { return row.sum == A(0); });
    } else if (!tile.has(kRowSecond)) {
      tile.skip([](auto& row) { return row.target.left_out(); });
    }
  }

  template <class V>
  MX_INLINE void add_value_gradient(Row<V>& row) const {
    if (this->kind == TokenKind::kLogSumExp) {
      row.flat = row.gradient / row.sum;
      return;
    }
    const bool is_loss = this->kind == TokenKind::kCrossEntropy;
    const V g = row.target.position < 0 ? V{} : is_loss ? -row.gradient : row.gradient;
    row.at_target = g * row.target.weight * this->target_share;
    row.spread = g * this->class_share;
    row.flat = -(kSmooth ? row.at_target + g * row.mean : row.at_target) / row.sum;
  }

  template <bool kTilts, class V>
  static MX_INLINE V dz(const Row<V>& row, const Element<V>& element) {
    const V gap = row.exponent.template clamp<0>(row.exponent.gap(element.input));
    const V e = row.exponent.template exp_of_clamped<0>(gap);
    V rest = element.position == row.target.position ? row.at_target : V{};
    if constexpr (kSmooth) rest = fused_multiply_add(element.second, row.spread, rest);
    const V z = gap * row.exponent.to_z;
    return fused_multiply_add(e, kTilts ? fused_multiply_add(z, row.tilt, row.flat) : row.flat,
                              rest);
  }

  static constexpr int kUses = kUseInput | (kSmooth ? kUseSecond : 0);

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    using V = typename Tile::V;
    tile.reduce(
        Sums<V>{kWithin32Eps}, uses<kUses | kRare>,
        [](auto& row, auto& element) MX_LAMBDA {
          const V z = row.exponent.gap(element.input) * row.exponent.to_z;
          return Several<V, 1>{z == -kInfinity<A> ? V{} : dz<true>(row, element) * z};
        },
        [](auto& row, auto total) { row.moment = total(0); });
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, const Row<V>& other) const {
    row.moment.add(other.moment);
  }

  // dT = -sum(dz * x / T) / T. Only logsumexp's dz does not sum to 0, so only it needs the top.
  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    using V = typename Tile::V;
    if (!wants_temperature_gradient) return;
    tile.store(kRowResult, [&](auto& row) {
      const V slope = row.exponent.slope();
      const V top = this->kind == TokenKind::kLogSumExp ? row.gradient * (row.top * slope) : V{};
      return row.sum == A(0) ? V{} : -(row.moment.value() + top) * slope;
    });
  }

  template <class Tile>
  MX_INLINE void map(Tile& tile) const {
    const auto write = [&]<bool kTilts>(std::bool_constant<kTilts>) {
      tile.map(uses<kUses | kBusy>, [](auto& row, auto& element) MX_LAMBDA {
        return dz<kTilts>(row, element) * row.exponent.slope();
      });
    };
    if constexpr (!kSmooth) {
      if (tile.has(kRowSecond)) return write(std::true_type{});
    }
    write(std::false_type{});
  }
};

}  // namespace mxops
