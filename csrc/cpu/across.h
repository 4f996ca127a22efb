// The hot loops for rows that lie side by side in memory, one to a lane.
#pragma once

#include "cpu/pass.h"

namespace mxops {

// Calls visit(block, first row) for each vector of rows.
template <class A, class F>
MX_INLINE void sweep(int64_t rows, F visit) {
  const int64_t last = step_back<A>(rows, rows);
  MX_NO_UNROLL for (int64_t b = 0, at = 0; at < rows; ++b, at += kWidth<A>) {
    visit(b, std::min(at, last));
  }
}

// The lines that a sweep walks side by side: few enough for the prefetcher's streams and the
// cache's ways.
template <class AReader>
constexpr int lines_to_reduce() {
  if (AReader::kEffort == kRare) return 1;
  if (AReader::kEffort == kVeryHeavy) return 2;
  return AReader::kEffort == kLight && AReader::kSources == 1 ? 8 : 4;
}
template <class AReader>
constexpr int lines_to_map() {
  if (AReader::kEffort == kRare) return 1;
  return AReader::kSources == 1 ? 4 : 2;
}

// Whether a sweep should prefetch the next lines at this block: once for each cache line, if the
// tiling asks for it.
template <class A, class T>
struct PrefetchPoints {
  static constexpr int64_t kBlocksApart = std::max<int64_t>(kCacheLine / sizeof(T) / kWidth<A>, 1);
  int64_t wanted;

  explicit PrefetchPoints(const Window& window) : wanted(window.tiling.prefetches ? 0 : -1) {}
  MX_INLINE bool operator()(int64_t block) const { return (block & (kBlocksApart - 1)) == wanted; }
};

// Two terms to a chain, so that a sweep rounds as little as a pairwise sum.
template <class Monoid, int lines>
using SweepSum = Chains<Monoid, std::max(lines / 2, 1)>;

template <class Monoid, int count, class AReader, class Row, class Add>
MX_INLINE auto add_lines(const AReader& reader, int64_t line, int64_t at, const Row& rows,
                         Add& add) {
  SweepSum<Monoid, count> sum;
  reader.template across<count>(
      line, at, [&](int i, auto&&... values) MX_LAMBDA { add(sum[i], rows, values...); });
  return sum.combined();
}

template <class A, class Monoid, class Row, class AReader, class Add, class Done>
MX_NOINLINE void reduce_across(const Window& window, Row* states, const AReader reader, Add add,
                               Done done) {
  const int64_t rows = window.rows;
  auto* const totals = static_cast<typename Monoid::Total*>(window.pass_scratch());
  auto* const pending = reinterpret_cast<typename Monoid::Partial*>(totals + window.blocks);
  sweep<A>(rows, [&](int64_t b, int64_t) MX_LAMBDA {
    totals[b] = Monoid::total_of(Monoid::neutral());
    pending[b] = Monoid::neutral();
  });

  constexpr int lines = lines_to_reduce<AReader>();
  constexpr bool rounds = Monoid::kRoundings != kNeverRounds;
  constexpr int sweeps_per_fold =
      Monoid::kRoundings - SweepSum<Monoid, lines>::roundings_for(lines) + 1;
  static_assert(sweeps_per_fold >= 1);
  const PrefetchPoints<A, typename AReader::Stored> starts_line(window);
  int room = sweeps_per_fold;
  in_steps_of<lines>(window.size, [&]<int count>(Count<count>, int64_t line) MX_LAMBDA {
    if (rounds && sweeps_per_fold > 1 && room-- == 0) {
      sweep<A>(rows, [&](int64_t b, int64_t) MX_LAMBDA {
        Monoid::fold(totals[b], std::exchange(pending[b], Monoid::neutral()));
      });
      room = sweeps_per_fold - 1;
    }
    sweep<A>(rows, [&](int64_t b, int64_t at) MX_LAMBDA {
      if (count > 1 && starts_line(b)) {
        MX_UNROLL for (int i = 0; i < count; ++i) {
          reader.template prefetch<1>(line + count + i, at);
        }
      }
      const auto partial = add_lines<Monoid, count>(reader, line, at, states[b], add);
      if constexpr (sweeps_per_fold == 1) {
        Monoid::fold(totals[b], partial);
      } else {
        pending[b] = Monoid::combine(pending[b], partial);
      }
    });
  });

  sweep<A>(rows, [&](int64_t b, int64_t) MX_LAMBDA {
    auto total = totals[b];
    if constexpr (sweeps_per_fold > 1) Monoid::fold(total, pending[b]);
    done(states[b], total);
  });
}

template <int count, class AReader, class AWriter, class Row, class F>
MX_INLINE void map_lines(const AReader& reader, const AWriter& writer, int64_t line, int64_t at,
                         const Row& rows, F& f) {
  typename AWriter::Results results[count];
  reader.template across<count>(line, at, [&](int i, auto... values) MX_LAMBDA {
    results[i] = writer.results(f(rows, values...));
  });
  MX_UNROLL for (int i = 0; i < count; ++i) writer.put(line + i, at, results[i]);
}

template <class A, class Row, class AReader, class AWriter, class F>
MX_NOINLINE void map_across(const Window& window, const Row* states, const AReader reader,
                            const AWriter writer, F f) {
  const int64_t rows = window.rows;
  const PrefetchPoints<A, typename AReader::Stored> starts_line(window);
  constexpr int lines = lines_to_map<AReader>();
  in_steps_of<lines>(window.size, [&]<int count>(Count<count>, int64_t line) MX_LAMBDA {
    sweep<A>(rows, [&](int64_t b, int64_t at) MX_LAMBDA {
      if (count > 1 && starts_line(b)) {
        MX_UNROLL for (int i = 0; i < count; ++i) {
          reader.template prefetch<1>(line + count + i, at);
          writer.template prefetch<1>(line + count + i, at);
        }
      }
      map_lines<count>(reader, writer, line, at, states[b], f);
    });
  });
}

}  // namespace mxops
