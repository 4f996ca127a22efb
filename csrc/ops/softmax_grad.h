// The gradients of softmax, softmin and log_softmax. With p the probabilities and dy the incoming
// gradient:
//
//   softmax      dz = p * (dy - center),   center = sum(p * dy)
//   log_softmax  dz = dy - p * center,     center = sum(dy)
//
// and dx = dz * sign / temperature. Each op has weights w in proportion to p, and divides by sum(w)
// even where that is nominally 1. That cancels the rounding of a saved output.
#pragma once

#include "ops/online_softmax.h"
#include "ops/ranged_sum.h"

namespace mxops {

// What turns p and dy into dx. dy is scaled, so that neither its sums nor dy - center overflow.
template <class V, bool kLog>
struct GradientFormula {
  using A = ScalarOf<V>;
  V dy_scale, center, factor;

  // `scaled_center` is the center of dy * sums.scale.
  MX_INLINE void set(V scaled_center, const RangedSum<V, 1>& sums, V slope) {
    dy_scale = sums.scale;
    center = scaled_center;
    factor = slope * sums.inverse_scale();
  }

  MX_INLINE V scaled_dz(V p, V dy) const {
    if constexpr (kLog) return fused_multiply_add(p, -center, dy * dy_scale);
    return fused_multiply_add(dy, dy_scale, -center) * p;
  }

  MX_INLINE V dx(V p, V dy) const { return scaled_dz(p, dy) * factor; }

  // With no temperature and no huge dy, plain_dx gives the same bits in fewer instructions.
  MX_INLINE auto is_scaled() const { return (dy_scale != A(1)) | (factor != A(1)); }
  MX_INLINE V plain_dx(V p, V dy) const {
    return kLog ? fused_multiply_add(p, -center, dy) : (dy - center) * p;
  }
};

// Writes row.formula's dx, from p_of(row, the first source) and dy. Wider types wait on memory, so
// only 16-bit ones get a second loop for the plain formula.
template <class Tile, class Sources, class Output, class Probability>
MX_INLINE void map_gradient(Tile& tile, Sources sources, Output dx, Probability p_of) {
  using V = typename Tile::V;
  if constexpr (kIs16BitFloat<typename Tile::Input>) {
    if (!tile.any([](auto& row) { return row.formula.is_scaled(); })) {
      return tile.map(sources, writes(dx), [p_of](const auto& row, V source, V dy) MX_LAMBDA {
        return row.formula.plain_dx(p_of(row, source), dy);
      });
    }
  }
  tile.map(sources, writes(dx), [p_of](const auto& row, V source, V dy) MX_LAMBDA {
    return row.formula.dx(p_of(row, source), dy);
  });
}

template <bool kLog>
struct SoftmaxGradOperands {
  static constexpr ElementInput<0, kLog ? Fill::kLowest : Fill::kZero> kY{};
  static constexpr ElementInput<1, Fill::kZero> kDy{};
  static constexpr ElementOutput<2> kDx{};
  static constexpr RowInput<3, kOptional> kTemperatures{};
  static constexpr RowInput<4, kOptional> kUnderflow{};  // see SoftmaxOperands
  static constexpr auto kOperands = declare(kY, kDy, kDx, kTemperatures, kUnderflow);
};

// From the saved output. A 16-bit log_softmax is too coarse for that, so it has no loops here.
template <class A, bool kLog>
struct SoftmaxGrad : Op<A>, SoftmaxGradOperands<kLog> {
  using Formats = std::conditional_t<
      sizeof(A) == 8, GeneralFormat<A>,
      std::conditional_t<kLog, FormatList<Format<float, Half>, Format<float, BFloat16>, Format<A>>,
                         FormatList<Format<Half>, Format<BFloat16>, Format<float, Half>,
                                    Format<float, BFloat16>, Format<A>>>>;
  using Operands = SoftmaxGradOperands<kLog>;
  using Operands::kY, Operands::kDy, Operands::kDx, Operands::kTemperatures, Operands::kUnderflow;
  static constexpr Effort kEffort = kLog ? kHeavy : kLight;
  static constexpr Accuracy kAccuracy = Accuracy::k32Eps;  // of terms that may cancel

  Temperature<A> temperature;

  template <class V>
  struct Row {
    Exponent<V> exponent;
    WideSum<V> weight;
    RangedSum<V, 1> ranged;  // of w * dy, or of dy
    V dy_sum, dy_count;      // only with kUnderflow
    GradientFormula<V, kLog> formula;
  };

  template <class V>
  static MX_INLINE V weight_of(V y) {
    if constexpr (!kLog) return y;
    return exp2_of_product<kAccuracy, 0>(y, splat<V>(kLog2e), splat<V>(kLn2));
  }

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    using V = typename Tile::V;
    using Input = typename Tile::Input;
    // Only a float16 result has lost any weight. It comes as it is, or in the general format.
    constexpr bool may_be_float16 =
        !kLog && !std::is_same_v<Input, BFloat16> && std::is_same_v<Input, typename Tile::Output>;
    if constexpr (kLog) {
      scan_sums<2>(tile, reads<kHeavy>(kY, kDy, kNewStash));
    } else if constexpr (!may_be_float16) {
      scan_sums<2>(tile, reads(kY, kDy));
    } else if (std::is_same_v<Input, Half> || tile.has(kUnderflow)) {
      scan_sums<3>(tile, reads(kY, kDy));
    } else if constexpr (!std::is_same_v<Input, Half>) {
      scan_sums<2>(tile, reads(kY, kDy));
    }
    if (may_be_float16 && tile.has(kUnderflow)) {
      tile.count_taking_part([](auto& row, IntOf<V> count) { row.dy_count = float_of<V>(count); });
    }
    const auto term = [](const auto&, V scale, V y, V dy)
                          MX_LAMBDA { return kLog ? dy * scale : dy * scale * y; };
    keep_in_range<kRoundingsWithin<kAccuracy>>(tile, term, kY, kDy);
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, const Row<V>& other) const {
    row.ranged.merge(other.ranged);
    row.weight.add(other.weight);
    row.weight.normalize();
    row.dy_sum += other.dy_sum;
    row.dy_count += other.dy_count;
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    using V = typename Tile::V;
    temperature.begin(tile, kTemperatures);  // not sooner: on a GPU it would hold registers
    if (!kLog && tile.has(kUnderflow)) {
      // Which elements lost this weight is not known, so it stands at the mean of dy.
      tile.load(kUnderflow, [](auto& row, V lost) {
        const V mean = rough_quotient(row.dy_sum, row.dy_count);
        const auto counts = is_finite(lost) & is_finite(mean);
        row.weight.low += counts ? lost : V{};
        row.ranged.sum.low += counts ? lost * mean * row.ranged.scale : V{};
      });
    }
    tile.each([](auto& row) {
      const V weight = row.weight.high + row.weight.low;
      const V center =
          weight == A(0) && !kLog ? V{} : rough_quotient(row.ranged.sum.value(), weight);
      row.formula.set(center, row.ranged, row.exponent.slope());
    });
  }

  template <class Tile>
  MX_INLINE void map(Tile& tile) const {
    using V = typename Tile::V;
    if constexpr (kLog) {
      if (tile.keeps_stash()) {
        return map_gradient(tile, reads(kStash, kDy), kDx,
                            [](const auto&, V w) MX_LAMBDA { return w; });
      }
    }
    map_gradient(tile, reads<kEffort>(kY, kDy), kDx,
                 [](const auto&, V y) MX_LAMBDA { return weight_of(y); });
  }

 private:
  // The third sum is that of dy.
  template <int count, class Tile, class Sources>
  static MX_INLINE void scan_sums(Tile& tile, Sources sources) {
    using V = typename Tile::V;
    tile.reduce(
        SumsWithin<kAccuracy, V, count>{}, sources,
        [](auto& sums, const auto&, V y, V dy, auto&... stash) MX_LAMBDA {
          const V w = weight_of(y);
          ((stash = w), ...);
          sums(0) += w;
          sums(1) = kLog ? sums(1) + dy : fused_multiply_add(w, dy, sums(1));
          if constexpr (count == 3) sums(2) += dy;
        },
        [](auto& row, auto totals) {
          row.weight = totals(0);
          row.ranged.sum = totals(1);
          if constexpr (count == 3) row.dy_sum = totals(2).high;
        });
  }
};

// In log_softmax's gradient a tiny weight is lost beside dy in any case, so it needs no lift. Then
// `center` can be divided by the weights' sum without underflow, which spares each element that.
template <bool kLog>
inline constexpr int kWeightLift = kLog ? 0 : kLift;

struct SoftmaxGradFromInputOperands {
  enum Plane { kMaxvalPlane, kNormalizerPlane, kDyScalePlane, kCenterPlane, kFactorPlane, kPlanes };

  static constexpr ElementInput<0, Fill::kLowest> kX{};
  static constexpr ElementInput<1, Fill::kZero> kDy{};
  static constexpr ElementOutput<2> kDx{};
  static constexpr RowInput<3, kOptional> kTemperatures{};
  static constexpr RowOutput<4, kOptional, kPlanes> kStats{};  // for SoftmaxTemperatureGrad
  static constexpr auto kOperands = declare(kX, kDy, kDx, kTemperatures, kStats);
};

// From the saved input, by the online softmax. Only log_softmax usually comes this way.
template <class A, bool kLog>
struct SoftmaxGradFromInput : Op<A>, SoftmaxGradFromInputOperands {
  using Formats = std::conditional_t<kLog, UsualFormats<A>, GeneralFormat<A>>;
  static constexpr Effort kEffort = kHeavy;
  static constexpr bool kRunsInRegisters = kLog && sizeof(A) == 4;
  static constexpr Accuracy kAccuracy = Accuracy::k32Eps;  // of terms that may cancel

  Temperature<A> temperature;

  template <class V>
  struct Row : OnlineSoftmax<V> {
    RangedSum<V, 1> ranged;  // of w * dy, or of dy
    V normalizer;
    GradientFormula<V, kLog> formula;

    MX_INLINE V weight_of(V x) const {
      return this->exponent.template exp<kAccuracy, kWeightLift<kLog>>(x);
    }
    MX_INLINE V p_of(V w) const { return kLog ? w : w * normalizer; }
  };

  template <class Tile>
  MX_INLINE void begin(Tile& tile) const {
    temperature.begin(tile, kTemperatures);
  }

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    using V = typename Tile::V;
    scan_maxval(tile, kX, temperature.ranking());
    tile.reduce(
        SumsWithin<kAccuracy, V, 2>{}, reads<kHeavy>(kX, kDy, kNewStash),
        [](auto& sums, const auto& row, V x, V dy, V& w) MX_LAMBDA {
          w = row.weight_of(x);
          sums(0) += w;
          sums(1) = kLog ? sums(1) + dy : fused_multiply_add(w, dy, sums(1));
        },
        [](auto& row, auto totals) {
          row.sum = totals(0);
          row.ranged.sum = totals(1);
        });
    const auto term = [](const auto& row, V scale, V x, V dy)
                          MX_LAMBDA { return kLog ? dy * scale : dy * scale * row.weight_of(x); };
    keep_in_range<kRoundingsWithin<kAccuracy>>(tile, term, kX, kDy);
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, Row<V> other) const {
    const V maxval = larger(row.maxval, other.maxval);
    const auto raise = [maxval](Row<V>& side) MX_LAMBDA {
      const Rescaling<V> rescaling = side.raise_maxval(maxval);
      if constexpr (!kLog) rescaling.apply(side.ranged.sum);
    };
    raise(row);
    raise(other);
    row.add(other);
    row.ranged.merge(other.ranged);
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    tile.each([](auto& row) {
      row.normalizer = rough_quotient(splat<typename Tile::V>(1), row.sum.high + row.sum.low);
      row.formula.set(row.ranged.sum.value() * row.normalizer, row.ranged, row.exponent.slope());
    });
    if (!tile.has(kStats)) return;
    tile.store(kStats, [](auto& row) { return row.maxval; }, kMaxvalPlane);
    tile.store(kStats, [](auto& row) { return row.normalizer; }, kNormalizerPlane);
    tile.store(kStats, [](auto& row) { return row.formula.dy_scale; }, kDyScalePlane);
    tile.store(kStats, [](auto& row) { return row.formula.center; }, kCenterPlane);
    tile.store(kStats, [](auto& row) { return row.formula.factor; }, kFactorPlane);
  }

  template <class Tile>
  MX_INLINE void map(Tile& tile) const {
    using V = typename Tile::V;
    if (tile.keeps_stash()) {
      map_gradient(tile, reads(kStash, kDy), kDx,
                   [](const auto& row, V w) MX_LAMBDA { return row.p_of(w); });
    } else {
      map_gradient(tile, reads<kHeavy>(kX, kDy), kDx,
                   [](const auto& row, V x) MX_LAMBDA { return row.p_of(row.weight_of(x)); });
    }
  }
};

struct SoftmaxTemperatureGradOperands {
  static constexpr ElementInput<0, Fill::kLowest> kX{};
  static constexpr ElementInput<1, Fill::kZero> kDy{};
  static constexpr RowInput<2, kOptional> kTemperatures{};
  static constexpr RowInput<3, kRequired, SoftmaxGradFromInputOperands::kPlanes> kStats{};
  static constexpr RowOutput<4> kResult{};
  static constexpr auto kOperands = declare(kX, kDy, kTemperatures, kStats, kResult);
};

// Each row's dtemperature = -sum(dz * z) / temperature, from SoftmaxGradFromInput's statistics.
template <class A, bool kLog>
struct SoftmaxTemperatureGrad : Op<A>, SoftmaxTemperatureGradOperands {
  using Formats = GeneralFormat<A>;
  using Planes = SoftmaxGradFromInputOperands;
  static constexpr bool kRereads = false, kRunsInRegisters = false;
  static constexpr Accuracy kAccuracy = Accuracy::k32Eps;

  Temperature<A> temperature;

  template <class V>
  struct Row {
    Exponent<V> exponent;
    V normalizer;
    GradientFormula<V, kLog> formula;
    WideSum<V> moment;
  };

  template <class Tile>
  MX_INLINE void begin(Tile& tile) const {
    using V = typename Tile::V;
    temperature.begin(tile, kTemperatures);
    tile.load(kStats, [](auto& row, V v) { row.exponent.set_maxval(v); }, Planes::kMaxvalPlane);
    tile.load(kStats, [](auto& row, V v) { row.normalizer = v; }, Planes::kNormalizerPlane);
    tile.load(kStats, [](auto& row, V v) { row.formula.dy_scale = v; }, Planes::kDyScalePlane);
    tile.load(kStats, [](auto& row, V v) { row.formula.center = v; }, Planes::kCenterPlane);
    tile.load(kStats, [](auto& row, V v) { row.formula.factor = v; }, Planes::kFactorPlane);
  }

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    using V = typename Tile::V;
    tile.reduce(
        SumsWithin<kAccuracy, V>{}, reads<kRare>(kX, kDy),
        [](auto& sums, const auto& row, V x, V dy) MX_LAMBDA {
          const V w = row.exponent.template exp<kAccuracy, kWeightLift<kLog>>(x);
          const V dz = row.formula.scaled_dz(kLog ? w : w * row.normalizer, dy);
          const V z = row.exponent.z(x);
          sums(0) += z == -kInfinity<A> ? V{} : dz * z;
        },
        [](auto& row, auto totals) { row.moment = totals(0); });
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, const Row<V>& other) const {
    row.moment.add(other.moment);
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    tile.store(kResult, [&](auto& row) {
      return -row.moment.value() * row.formula.factor * temperature.sign;
    });
  }
};

}  // namespace mxops
