// What the per-token functions and their gradients share: the kinds, and each row's target.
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

template <class V>
struct Target {
  IntOf<V> position;  // -1 where the row is ignored, -2 where the class is left out
  V logit, weight;

  MX_INLINE auto ignored() const { return position == -1; }
  MX_INLINE auto left_out() const { return position == -2; }

  template <class Mask>
  MX_INLINE void leave_out(Mask where) {
    position = (where & (position >= 0)) ? splat<IntOf<V>>(-2) : position;
  }
};

// kSecond holds cross_entropy's class weights. kSmooth spreads `smoothing` over them.
template <class A, bool kSmooth>
struct TokenOp : Op<A> {
  static constexpr bool kHasSecond = kSmooth, kFillIsNeutral = !kSmooth, kRunsInRegisters = false;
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
  MX_INLINE void begin(Tile& tile, bool needs_logit = true) const {
    temperature.begin(tile);
    if (!tile.has(kIndex)) return;
    using V = typename Tile::V;
    using I = IntOf<V>;
    const int64_t classes = tile.row_size(), ignored = ignore_index;
    const auto checked = [=, this](int64_t index) MX_LAMBDA {
      const bool in_range = uint64_t(index) < uint64_t(classes);
      if (!in_range && index != ignored) reject(index);
      return in_range && index != ignored ? index : -1;
    };
    tile.load_integer(kIndex, checked, [](auto& row, I position) {
      row.target.position = position;
      row.target.weight = position < 0 ? V{} : splat<V>(1);
    });
    const auto target = [](auto& row) { return row.target.position; };
    if (needs_logit) tile.gather(kInput, target, [](auto& row, V x) { row.target.logit = x; });
    if (tile.has(kSecond))
      tile.gather(kSecond, target, [](auto& row, V w) { row.target.weight = w; });
    if (tile.has(kMask)) {
      tile.gather(kMask, target, [](auto& row, V keeps) { row.target.leave_out(keeps == A(0)); });
    }
    if (tile.has(kLength)) {
      tile.load_integer(
          kLength,
          [=](int64_t length) MX_LAMBDA {
            return length < 0 ? 0 : length < classes ? length : classes;
          },
          [](auto& row, I length) { row.target.leave_out(row.target.position >= length); });
    }
    tile.skip([](auto& row) { return row.target.ignored(); });
  }
};

}  // namespace mxops
