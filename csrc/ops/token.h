// log_prob, entropy, logsumexp and cross_entropy: the softmax state with a per-row epilogue.
#pragma once

#include <cassert>

#include "ops/exponent.h"

namespace mxops {

// Mirrored in torch_mxops/_ops/token.py.
enum class TokenKind : int { kLogProb, kEntropy, kLogProbAndEntropy, kLogSumExp, kCrossEntropy };

// The planes of kStats, which forward hands to backward.
enum TokenPlane : int {
  kTopPlane,
  kSumPlane,     // sum of exp(z)
  kMomentPlane,  // the mean of z under p; with label smoothing, the smoothing's total weight
  kWeightPlane,  // cross_entropy: the target's class weight, 0 in an ignored row
  kLossPlane,    // cross_entropy: the row's loss, on its way to a sum or mean
  kTokenPlanes
};
static_assert(kTokenPlanes <= kMaxPlanes);

template <class V>
struct Target {
  IntOf<V> position;  // -1 where the row is ignored, -2 where the class is left out
  V logit, weight;

  MX_INLINE auto ignored() const { return position == -1; }
  MX_INLINE auto left_out() const { return position == -2; }
};

// kSecond holds cross_entropy's class weights. kSmooth spreads `smoothing` over them.
template <class A, bool kSmooth>
struct TokenOp : Op<A> {
  static constexpr bool kHasSecond = kSmooth, kFillIsNeutral = !kSmooth, kHasShortEpilogue = false;
  Temperature<A> temperature;
  TokenKind kind;
  A target_share;  // 1 - label_smoothing
  A class_share;   // label_smoothing / classes
  int64_t ignore_index;
  int64_t* bad_index;  // on the CPU, receives an index that is out of range

  MX_INLINE bool has_entropy() const {
    return kind == TokenKind::kEntropy || kind == TokenKind::kLogProbAndEntropy;
  }

  MX_INLINE void reject(int64_t index) const {
#ifdef __CUDA_ARCH__
    assert(false && "torch_mxops: class index out of range");
#else
    __atomic_store_n(bad_index, index, __ATOMIC_RELAXED);
#endif
  }

  template <class Tile>
  MX_INLINE void begin(Tile& tile) const {
    temperature.begin(tile);
    if (!tile.has(kIndex)) return;
    tile.each_scalar([&](auto& row, int lane, const auto& cursor) {
      const int64_t index = cursor.template read<int64_t>(kIndex);
      const bool in_range = index >= 0 && index < cursor.problem.row_size;
      if (index == ignore_index || !in_range) {
        if (index != ignore_index) reject(index);
        set_lane(row.target.position, lane, -1);
        return;
      }
      set_lane(row.target.position, lane, cursor.takes_part(index) ? index : -2);
      set_lane(row.target.logit, lane, cursor.template read<A>(kInput, index));
      set_lane(row.target.weight, lane,
               tile.has(kSecond) ? cursor.template read<A>(kSecond, index) : A(1));
    });
    tile.skip([](auto& row) { return row.target.ignored(); });
  }
};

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
    TokenOp<A, kSmooth>::begin(tile);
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
