// softmax, softmin and log_softmax. With z = (sign * x - max) / temperature along a row:
//
//   softmax      y = exp(z) / sum(exp(z))
//   log_softmax  y = z - log(sum(exp(z)))
#pragma once

#include "ops/online_softmax.h"

namespace mxops {

enum class SoftmaxKind : int { kSoftmax, kLogSoftmax, kSoftmin };

// Same-dtype calls, and the conversions between 16 and 32 bits.
template <class A, Accuracy accuracy>
using SoftmaxFormats = std::conditional_t<
    std::is_same_v<A, double>, GeneralFormat<double>,
    std::conditional_t<accuracy == Accuracy::k16Bit,
                       FormatList<Format<Half>, Format<BFloat16>, Format<float, Half>,
                                  Format<float, BFloat16>, Format<float>>,
                       FormatList<Format<Half, float>, Format<BFloat16, float>, Format<float>>>>;

// Just enough for bfloat16's subnormals; wider results that small may be 0. Any more would make
// more products underflow, and Intel's processors take hundreds of cycles over each.
template <Accuracy accuracy>
inline constexpr int kSoftmaxLift = accuracy == Accuracy::k16Bit ? 8 : 0;

struct SoftmaxOperands {
  enum Plane { kMaxvalPlane, kNormalizerPlane, kPlanes };

  static constexpr ElementInput<0, Fill::kLowest> kX{};
  static constexpr ElementOutput<1> kY{};
  static constexpr RowInput<2, kOptional> kTemperatures{};
  // The probability that rounding y to float16 loses among its subnormals. A long tail of them can
  // hold a few percent of a row, and the gradient needs that back.
  static constexpr RowOutput<3, kOptional> kUnderflow{};
  // Comes with kUnderflow, and is written in its place if the rows are taken in chunks.
  static constexpr RowOutput<4, kOptional, kPlanes> kStats{};
  static constexpr auto kOperands = declare(kX, kY, kTemperatures, kUnderflow, kStats);
};

// What rounding e * normalizer to a multiple of 2^-24, as float16 does to small values, takes away.
template <class V>
MX_INLINE V lost_to_float16(V e, V normalizer) {
  const V rounder = splat<V>(kTwoTo<ScalarOf<V>, kFractionBits<ScalarOf<V>> - 24>);
  return fused_multiply_add(e, normalizer, rounder - fused_multiply_add(e, normalizer, rounder));
}

template <class A, Accuracy accuracy>
struct SoftmaxBase : Op<A> {
  using Formats = SoftmaxFormats<A, accuracy>;
  static constexpr Effort kEffort = kHeavy;
  Temperature<A> temperature;

  template <class V>
  struct Row : OnlineSoftmax<V> {
    V normalizer;  // softmax multiplies exp(z) by it; log_softmax adds it to z
    V underflow;
  };

  template <class V>
  MX_INLINE void merge(Row<V>& row, Row<V> other) const {
    const V maxval = larger(row.maxval, other.maxval);
    row.raise_maxval(maxval);
    other.raise_maxval(maxval);
    row.add(other);
  }

  // The result for -inf is the output's fill, except in a row that is NaN or empty.
  template <class Tile>
  static MX_INLINE void spare_fills(Tile& tile) {
    tile.maps_fills_to_fills([](auto& row) { return is_finite(row.normalizer); });
  }
};

template <class A, Accuracy accuracy>
struct Softmax : SoftmaxBase<A, accuracy>, SoftmaxOperands {
  template <class Tile>
  MX_INLINE void begin(Tile& tile) const {
    this->temperature.begin(tile, kTemperatures);
  }

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    scan_maxval(tile, kX, this->temperature.ranking());
    scan_exponentials<accuracy, kSoftmaxLift<accuracy>>(tile, kX, kNewStash);
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    using V = typename Tile::V;
    tile.each([](auto& row) {
      const V sum = row.sum.high + row.sum.low;
      row.normalizer = accuracy == Accuracy::k16Bit ? rough_quotient(splat<V>(1), sum) : A(1) / sum;
    });
    if (tile.has(kStats) && !tile.holds_whole_rows()) {
      tile.store(kStats, [](auto& row) { return row.maxval; }, kMaxvalPlane);
      tile.store(kStats, [](auto& row) { return row.normalizer; }, kNormalizerPlane);
    }
  }

  template <class Tile>
  MX_INLINE void map(Tile& tile) const {
    using V = typename Tile::V;
    this->spare_fills(tile);
    if (tile.keeps_stash()) {
      map_from(tile, reads(kStash), [](const auto&, V e) MX_LAMBDA { return e; });
    } else {
      map_from(tile, reads<kHeavy>(kX), [](const auto& row, V x) MX_LAMBDA {
        return row.exponent.template exp<accuracy, kSoftmaxLift<accuracy>>(x);
      });
    }
  }

 private:
  template <class Tile, class Source, class Exponential>
  static MX_INLINE void map_from(Tile& tile, Source source, Exponential exponential) {
    using V = typename Tile::V;
    constexpr bool may_be_float16 = !std::is_same_v<typename Tile::Output, BFloat16> &&
                                    (accuracy == Accuracy::k16Bit || sizeof(A) == 8);
    // This comes first: on a GPU, a reduction after the stores would wait for them.
    if constexpr (may_be_float16) {
      if (tile.has(kUnderflow) && tile.holds_whole_rows()) {
        tile.reduce(
            SumsWithin<Accuracy::k16Bit, V>{}, source,
            [exponential](auto& sums, const auto& row, V value)
                MX_LAMBDA { sums(0) += lost_to_float16(exponential(row, value), row.normalizer); },
            [](auto& row, auto totals) { row.underflow = totals(0).value(); });
        tile.store(kUnderflow, [](auto& row) { return row.underflow; });
      }
    }
    tile.map(source, writes(kY), [exponential](const auto& row, V value) MX_LAMBDA {
      return exponential(row, value) * row.normalizer;
    });
  }
};

// Finds the underflow of rows that Softmax took in chunks, from the statistics that it stored.
template <class A, Accuracy accuracy>
struct SoftmaxUnderflow : Op<A> {
  using Formats =
      std::conditional_t<sizeof(A) == 8, GeneralFormat<A>, FormatList<Format<Half>, Format<float>>>;
  static constexpr bool kRereads = false, kRunsInRegisters = false;

  static constexpr ElementInput<0, Fill::kLowest> kX{};
  static constexpr RowInput<1, kOptional> kTemperatures{};
  static constexpr RowInput<2, kRequired, SoftmaxOperands::kPlanes> kStats{};
  static constexpr RowOutput<3> kUnderflow{};
  static constexpr auto kOperands = declare(kX, kTemperatures, kStats, kUnderflow);

  Temperature<A> temperature;

  template <class V>
  struct Row {
    Exponent<V> exponent;
    V normalizer, underflow;
  };

  template <class Tile>
  MX_INLINE void begin(Tile& tile) const {
    using V = typename Tile::V;
    temperature.begin(tile, kTemperatures);
    tile.load(
        kStats, [](auto& row, V maxval) { row.exponent.set_maxval(maxval); },
        SoftmaxOperands::kMaxvalPlane);
    tile.load(
        kStats, [](auto& row, V normalizer) { row.normalizer = normalizer; },
        SoftmaxOperands::kNormalizerPlane);
  }

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    using V = typename Tile::V;
    tile.reduce(
        SumsWithin<Accuracy::k16Bit, V>{}, reads<kHeavy>(kX),
        [](auto& sums, const auto& row, V x) MX_LAMBDA {
          const V e = row.exponent.template exp<accuracy, kSoftmaxLift<accuracy>>(x);
          sums(0) += lost_to_float16(e, row.normalizer);
        },
        [](auto& row, auto totals) { row.underflow = totals(0).value(); });
  }

  template <class V>
  MX_INLINE void merge(Row<V>& row, const Row<V>& other) const {
    row.underflow += other.underflow;
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    tile.store(kUnderflow, [](auto& row) { return row.underflow; });
  }
};

struct LogSoftmaxOperands {
  static constexpr ElementInput<0, Fill::kLowest> kX{};
  static constexpr ElementOutput<1, Fill::kLowest> kY{};
  static constexpr RowInput<2, kOptional> kTemperatures{};
  static constexpr auto kOperands = declare(kX, kY, kTemperatures);
};

template <class A, Accuracy accuracy>
struct LogSoftmax : SoftmaxBase<A, accuracy>, LogSoftmaxOperands {
  static constexpr bool kRunsInRegisters = false;

  template <class Tile>
  MX_INLINE void begin(Tile& tile) const {
    this->temperature.begin(tile, kTemperatures);
  }

  template <class Tile>
  MX_INLINE void scan(Tile& tile) const {
    scan_maxval(tile, kX, Ranking<A>::by_value());
    const auto every_row = [](const auto&) MX_LAMBDA { return true; };
    if constexpr (StashIsFree<Tile>) {
      scan_exponentials_below_maxval<accuracy>(tile, kX, every_row, kNewStash);
    } else {
      scan_exponentials_below_maxval<accuracy>(tile, kX, every_row);
    }
  }

  template <class Tile>
  MX_INLINE void finish(Tile& tile) const {
    tile.each([](auto& row) { row.normalizer = -row.log_total(); });
  }

  template <class Tile>
  MX_INLINE void map(Tile& tile) const {
    using V = typename Tile::V;
    const auto from_gap = [](const auto& row, V gap) MX_LAMBDA {
      return fused_multiply_add(gap, row.exponent.to_z, row.normalizer);
    };
    this->spare_fills(tile);
    if constexpr (StashIsFree<Tile>) {
      tile.map(reads(kStash), writes(kY), from_gap);
    } else {
      tile.map(reads(kX), writes(kY), [from_gap](const auto& row, V x) MX_LAMBDA {
        return from_gap(row, row.exponent.gap(x));
      });
    }
  }
};

}  // namespace mxops
