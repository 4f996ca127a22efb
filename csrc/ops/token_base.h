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

}  // namespace mxops
