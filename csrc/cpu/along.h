// The hot loops whose vectors run along a row. Row states are held one row to a lane, so these
// spread a row's state over a vector, and merge its lanes at the end.
#pragma once

#include <bit>

#include "cpu/pass.h"

namespace mxops {

// Where a row's groups of four vectors end, where its whole vectors end, and what is left. That
// rest is read as one vector that steps back to end with the row.
template <class A>
struct RowSteps {
  using I = IntOf<Vec<A>>;
  static constexpr int kLanes = kWidth<A>;

  MX_INLINE explicit RowSteps(int64_t size)
      : groups(size & -(4 * kLanes)),
        vectors(size & -kLanes),
        last(size == vectors ? -1 : step_back<A>(size, size)),
        unseen((lane_numbers<I>() >= int(vectors - last)) &
               (lane_numbers<I>() < int(size - last))) {}

  int64_t groups, vectors;
  int64_t last;  // negative if nothing is left
  I unseen;      // the lanes of the last vector that no other has
};

template <class A, class Term, class I>
MX_INLINE Term blend(I keep, const Term& term, const Term& otherwise) {
  using All = Fields<A, Term>;
  All all = bits_as<All>(term);
  MX_UNROLL for (int i = 0; i < All::kCount; ++i) {
    all.field[i] = Vec<A>((keep & I(all.field[i])) | (~keep & I(bits_as<All>(otherwise).field[i])));
  }
  return bits_as<Term>(all);
}

template <class A, class Monoid, class AReader, class Term, class Row>
MX_INLINE Accumulator<Monoid> add_up_row(Monoid monoid, const AReader& reader,
                                         const Lookahead& lookahead, Term& term, const Row& row,
                                         const RowSteps<A>& steps) {
  Accumulator<Monoid> sum(monoid);
  int64_t at = 0;
  for (; at < steps.groups; at += 4 * kWidth<A>) {
    reader.prefetch(lookahead, at);
    sum.add(combine_all<Monoid>(reader.template along<4>(term, row, at)));
  }
  if (at == steps.vectors && steps.last < 0) return sum;
  // Two chains, so that the rest rounds no more often than a group.
  auto even = Monoid::neutral(), odd = even;
  _Pragma("GCC unroll 1") for (; at < steps.vectors; at += kWidth<A>) {
    const auto longer = Monoid::combine(even, reader.template along<1>(term, row, at)(0));
    even = std::exchange(odd, longer);
  }
  if (steps.last >= 0) {
    const auto last = reader.template along<1>(term, row, steps.last)(0);
    even = Monoid::combine(even, blend<A>(steps.unseen, last, Monoid::neutral()));
  }
  sum.add(Monoid::combine(even, odd));
  return sum;
}

template <class A, class Row, class Monoid, class AReader, class Term, class Done>
__attribute__((noinline)) void reduce_along(const Window<A>& window, Row* states,
                                            const Monoid monoid, AReader reader, Term term,
                                            Done done) {
  constexpr int lanes = kWidth<A>, merges = std::countr_zero(unsigned{lanes});
  Lookahead lookahead = reader.lookahead(window);
  const RowEnds<A> ends = window.row_ends();
  RowSteps<A> steps(ends.size);
  // A short row leaves room in the error bound for merging its lanes without compensation.
  const bool plain =
      !Monoid::kRounds || window.full_size <= (monoid.groups_per_fold - merges) * 4 * lanes;
  const auto combine = [](auto& a, const auto& b) MX_LAMBDA { a = Monoid::combine(a, b); };
  const auto merge = [](auto& a, const auto& b) MX_LAMBDA { Monoid::merge(a, b); };
  for (int64_t first = 0, rows = window.rows; first < rows; first += lanes, ++states) {
    typename Monoid::Term sums[lanes];
    typename Monoid::Total totals[lanes];
    const auto keep = [&](int lane, Accumulator<Monoid> sum) MX_LAMBDA {
      plain ? void(sums[lane] = sum.unfolded()) : void(totals[lane] = sum.total());
    };
    const int count = std::min<int64_t>(lanes, rows - first);
    for (int lane = 0; lane < count; ++lane, reader.next_line(), lookahead.next_line()) {
      if (ends.limits) steps = RowSteps<A>(ends(first + lane));
      keep(lane, add_up_row(monoid, reader, lookahead, term, spread_lane<A>(*states, lane), steps));
    }
    for (int lane = count; lane < lanes; ++lane) keep(lane, Accumulator<Monoid>(monoid));
    done(*states,
         plain ? Monoid::total_of(merge_lanes<A>(sums, combine)) : merge_lanes<A>(totals, merge));
  }
}

template <class A, class Row, class AReader, class F>
__attribute__((noinline)) void map_along(const Window<A>& window, const Row* states, AReader reader,
                                         F value, const Matrix output) {
  constexpr int lanes = kWidth<A>;
  const RowEnds<A> ends = window.row_ends();
  auto* target = output.at<typename AReader::Stored>(0, 0);
  for (uint64_t line = 0, rows = window.rows; line < rows;
       ++line, reader.next_line(), target += output.pitch) {
    const Row row = spread_lane<A>(states[line / lanes], line % lanes);
    const int64_t end = ends(line), last = step_back<A>(end, end);
    int64_t at = 0;
    for (; at + 4 * lanes <= end; at += 4 * lanes) {
      const auto values = reader.template along<4>(value, row, at);
      MX_UNROLL for (int i = 0; i < 4; ++i) store(target + at + i * lanes, values(i));
    }
    for (; at < end; at += lanes) {
      const int64_t from = std::min(at, last);
      store(target + from, reader.template along<1>(value, row, from)(0));
    }
  }
}

}  // namespace mxops
