// The loops behind an op's passes. Row states are always held one row to a lane; a pass either
// keeps that arrangement (across) or takes each row in turn and merges its lanes (along).
#pragma once

#include "cpu/window.h"
#include "ops/op.h"

namespace mxops {

template <class A, class Row>
class CpuTile {
 public:
  using V = Vec<A>;
  using I = IntOf<V>;
  using Int = ScalarOf<I>;
  static constexpr int kLanes = kWidth<A>;

  CpuTile(const Problem& problem, const Tiling& tiling)
      : window(problem, tiling), states(static_cast<Row*>(window.row_states(0))) {}

  void seek(int64_t tile) {
    window.seek_tile(tile);
    blocks = ceil_div<int64_t>(window.rows, kLanes);
    // Across, the last block steps back over rows already covered, so that it reads no further.
    last_start_ = window.tiling.along ? window.rows : std::max<int64_t>(window.rows - kLanes, 0);
    for (int64_t b = 0; b < blocks; ++b) {
      MX_UNROLL for (int i = 0; i < Fields<A, Row>::kCount; ++i) {
        store_bytes(reinterpret_cast<V*>(states + b) + i, V{});
      }
    }
  }

  bool has(int slot) const { return window.problem.has(slot); }
  bool is_whole() const { return window.tiling.chunks == 1; }

  template <class F>
  void each(F f) {
    for (int64_t b = 0; b < blocks; ++b) f(states[b]);
  }

  template <class F>
  bool any(F holds) {
    I found{};
    for (int64_t b = 0; b < blocks; ++b) {
      found |= holds(states[b]) & (lane_numbers<I>() < Int(window.rows - start_of(b)));
    }
    return any_lane(found);
  }

  template <class F>
  void load(int slot, F use, int plane = 0) {
    A* const values = window.template row_values<A>();
    stage_in(window.per_row(slot, plane), 1, window.rows, values, 0);
    for (int64_t b = 0; b < blocks; ++b) use(states[b], mxops::load<A>(values + start_of(b)));
  }

  template <class F>
  void store(int slot, F value, int plane = 0) {
    auto* const values = window.template row_values<ScalarOf<decltype(value(*states))>>();
    for (int64_t b = 0; b < blocks; ++b) mxops::store(values + start_of(b), value(states[b]));
    stage_out(window.per_row(slot, plane), 1, window.rows, values, 0);
  }

  template <class F>
  void each_scalar(F f) {
    each_lane([&](Row& state, int lane, int64_t row) {
      const auto offset = [&](int slot) { return window.row_offset(slot, row); };
      f(state, lane, RowCursor<decltype(offset)>{window.problem, offset});
    });
  }

  // Leaves out every position of the rows for which `holds`.
  template <class F>
  void skip(F holds) {
    if (!any(holds)) return;
    window.limit_rows();
    for (int64_t b = 0; b < blocks; ++b) {
      Int* const limits = window.limits() + start_of(b);
      mxops::store(limits, holds(states[b]) ? I{} : mxops::load<Int>(limits));
    }
  }

  template <class F>
  void occupancy(F use) {
    Int* const flags = window.template row_values<Int>();
    for (int64_t row = 0; row < window.rows; ++row) flags[row] = window.is_occupied(row);
    for (int64_t b = 0; b < blocks; ++b) use(states[b], mxops::load<Int>(flags + start_of(b)));
  }

  template <class Monoid, int flags, class Term, class Done>
  void reduce(Monoid, std::integral_constant<int, flags>, Term term, Done done) {
    with_reader<flags, false>([&](const auto& reader, DType) {
      if (window.tiling.along) {
        reduce_along<Monoid>(reader, term, done);
      } else {
        reduce_across<Monoid>(reader, term, done);
      }
    });
  }

  template <int flags, class F>
  void map(std::integral_constant<int, flags>, F value) {
    with_reader<flags, true>([&](const auto& reader, DType dtype) {
      if (window.tiling.along) {
        map_along(reader, value, window.output(dtype));
      } else {
        map_across(reader, value, window.output(dtype));
      }
      window.commit_output(dtype);
    });
  }

  Window<A> window;
  Row* const states;
  int64_t blocks;

 private:
  // The operands of one pass, all stored as T. A line is a row when along, a position when across.
  template <class T, int flags>
  struct Reader {
    using Stored = T;
    Matrix input, second, stash;
    Int first_position, position_step;

    template <class F>
    MX_INLINE auto apply(F& f, const Row& row, int64_t line, int64_t at, I position) const {
      Element<V> element;
      A* const stashed = static_cast<A*>(stash.data) + line * stash.pitch + at;
      if constexpr (flags & kUseInput) element.input = read(input, line, at);
      if constexpr (flags & kUseSecond) element.second = read(second, line, at);
      if constexpr (flags & kUseStash) element.stash = mxops::load<A>(stashed);
      element.position = position;
      const auto result = f(row, element);
      if constexpr (flags & kSetStash) mxops::store(stashed, element.stash);
      return result;
    }

    template <class F>
    MX_INLINE auto along(F& f, const Row& row, int64_t line, int64_t at) const {
      const I position =
          lane_numbers<I>() * position_step + Int(first_position + Int(at) * position_step);
      return apply(f, row, line, at, position);
    }

    template <class F>
    MX_INLINE auto across(F& f, const Row& row, int64_t line, int64_t at) const {
      return apply(f, row, line, at, splat<I>(first_position + Int(line) * position_step));
    }

    static MX_INLINE V read(const Matrix& matrix, int64_t line, int64_t at) {
      return mxops::load<A>(static_cast<const T*>(matrix.data) + line * matrix.pitch + at);
    }
  };

  template <int flags, bool kWrites, class F>
  MX_INLINE void with_reader(F run) {
    constexpr uint32_t slots = (flags & kUseInput ? 1 << kInput : 0) |
                               (flags & kUseSecond ? 1 << kSecond : 0) |
                               (kWrites ? 1 << kOutput : 0);
    using Stored = std::conditional_t<(flags & kRare) != 0, Types<A>, FusedTypes<A>>;
    const DType dtype = flags & kRare ? kDType<A> : window.shared_dtype(slots);
    const Matrix input = flags & kUseInput ? window.input(kInput, dtype) : Matrix{};
    const Matrix second = flags & kUseSecond ? window.input(kSecond, dtype) : Matrix{};
    visit(Stored{}, dtype, [&]<class T>(T) {
      run(Reader<T, flags>{input, second, window.stash(), Int(window.first_position),
                           Int(window.position_step)},
          dtype);
    });
  }

  int64_t start_of(int64_t block) const { return std::min(block * kLanes, last_start_); }

  template <class F>
  void each_lane(F f) {
    for (int64_t b = 0; b < blocks; ++b) {
      const int64_t start = start_of(b), count = std::min<int64_t>(kLanes, window.rows - start);
      for (int lane = 0; lane < count; ++lane) f(states[b], lane, start + lane);
    }
  }

  template <class Monoid, class F>
  static MX_INLINE auto four_terms(F term) {
    const auto front = Monoid::combine(term(0), term(1));
    return Monoid::combine(front, Monoid::combine(term(2), term(3)));
  }

  template <class Term>
  static MX_INLINE Term blend(I keep, const Term& term, const Term& otherwise) {
    using All = Fields<A, Term>;
    All all = bits_as<All>(term);
    MX_UNROLL for (int i = 0; i < All::kCount; ++i) {
      all.field[i] = keep ? all.field[i] : bits_as<All>(otherwise).field[i];
    }
    return bits_as<Term>(all);
  }

  template <class Monoid, class AReader, class Term, class Done>
  __attribute__((noinline)) void reduce_along(const AReader reader, Term term, Done done) {
    const int64_t size = window.size, rows = window.rows;
    for (int64_t b = 0; b < blocks; ++b) {
      typename Monoid::Total totals[kLanes];
      const int count = std::min<int64_t>(kLanes, rows - b * kLanes);
      for (int lane = 0; lane < kLanes; ++lane) {
        auto total = Monoid::start();
        if (lane < count) {
          const Row row = spread_lane<A>(states[b], lane);
          const int64_t line = b * kLanes + lane;
          int64_t at = 0;
          for (; at + 4 * kLanes <= size; at += 4 * kLanes) {
            Monoid::fold(total, four_terms<Monoid>([&](int i) MX_LAMBDA {
                           return reader.along(term, row, line, at + i * kLanes);
                         }));
          }
          // The last vector steps back to end with the row, and drops the lanes it has seen.
          for (; at < size; at += kLanes) {
            const int64_t from = std::min(at, size - kLanes);
            const I unseen = lane_numbers<I>() >= Int(at - from);
            Monoid::fold(total,
                         blend(unseen, reader.along(term, row, line, from), Monoid::neutral()));
          }
        }
        totals[lane] = total;
      }
      done(states[b], merge_lanes<A, Monoid>(totals));
    }
  }

  template <class Monoid, class AReader, class Term, class Done>
  __attribute__((noinline)) void reduce_across(const AReader reader, Term term, Done done) {
    using Total = typename Monoid::Total;
    const int64_t size = window.size, count = blocks, last_start = last_start_;
    Total* const totals = window.template row_values<Total>();
    // Eight lines at a time: few enough streams for the prefetcher and for the cache's ways.
    int64_t first = 0;
    do {
      const int64_t end = std::min(first + 8, size);
      for (int64_t b = 0; b < count; ++b) {
        const int64_t at = std::min(b * kLanes, last_start);
        const Row& row = states[b];
        Total total = first ? totals[b] : Monoid::start();
        int64_t line = first;
        for (; line + 4 <= end; line += 4) {
          Monoid::fold(total, four_terms<Monoid>([&](int i) MX_LAMBDA {
                         return reader.across(term, row, line + i, at);
                       }));
        }
        for (; line < end; ++line) Monoid::fold(total, reader.across(term, row, line, at));
        totals[b] = total;
      }
      first = end;
    } while (first < size);
    for (int64_t b = 0; b < count; ++b) done(states[b], totals[b]);
  }

  template <class AReader, class F>
  __attribute__((noinline)) void map_along(const AReader reader, F value, const Matrix output) {
    const int64_t last = window.size - kLanes, rows = last < 0 ? 0 : window.rows;
    for (int64_t line = 0; line < rows; ++line) {
      const Row row = spread_lane<A>(states[line / kLanes], line % kLanes);
      auto* const target =
          static_cast<typename AReader::Stored*>(output.data) + line * output.pitch;
#pragma GCC unroll 2
      for (int64_t at = 0; at < last; at += kLanes) {
        mxops::store(target + at, reader.along(value, row, line, at));
      }
      mxops::store(target + last, reader.along(value, row, line, last));
    }
  }

  template <class AReader, class F>
  __attribute__((noinline)) void map_across(const AReader reader, F value, const Matrix output) {
    const int64_t size = window.size, count = blocks, last_start = last_start_;
    auto* const target = static_cast<typename AReader::Stored*>(output.data);
    for (int64_t first = 0; first < size; first += 4) {
      const int64_t end = std::min(first + 4, size);
      for (int64_t b = 0; b < count; ++b) {
        const int64_t at = std::min(b * kLanes, last_start);
        const Row row = states[b];
        for (int64_t line = first; line < end; ++line) {
          mxops::store(target + line * output.pitch + at, reader.across(value, row, line, at));
        }
      }
    }
  }

  int64_t last_start_;
};

}  // namespace mxops
