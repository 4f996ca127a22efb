// The hot loops whose vectors run along a row. Row states are held one row to a lane, so these
// spread a row's state over a vector, and merge its lanes at the end.
#pragma once

#include "cpu/pass.h"

namespace mxops {

// The vectors that a loop takes at a time.
template <Effort effort>
constexpr int vectors_in_group() {
  if (effort == kRare) return 1;
  return effort == kVeryHeavy ? 2 : 4;
}

// Where a row's whole vectors end, and what is left. That rest is read as one vector that steps
// back to end with the row.
template <class A>
struct RowTail {
  using I = IntOf<Vec<A>>;

  MX_INLINE explicit RowTail(int64_t size)
      : size(size),
        begin(size & -kWidth<A>),
        last(step_back<A>(size, size)),
        unseen((lane_numbers<I>() >= int(begin - last)) & (lane_numbers<I>() < int(size - last))) {}

  int64_t size, begin, last;
  I unseen;  // the lanes of the last vector that no other has
};

template <class A, class Struct, class I>
MX_INLINE Struct blend(I keep, const Struct& kept, const Struct& otherwise) {
  using All = Fields<A, Struct>;
  All all = bits_as<All>(kept);
  MX_UNROLL for (int i = 0; i < All::kCount; ++i) {
    all.field[i] = Vec<A>((keep & I(all.field[i])) | (~keep & I(bits_as<All>(otherwise).field[i])));
  }
  return bits_as<Struct>(all);
}

// Lane i of the result is all of values[i]. One copy serves every pass over such values.
template <class A, class Monoid, bool kCompensates, class Value>
MX_NOINLINE void merge_rows(Value* __restrict values, int count, Value* __restrict result) {
  const auto merge = [](Value& a, const Value& b) MX_LAMBDA {
    if constexpr (kCompensates) {
      Monoid::merge(a, b);
    } else {
      a = Monoid::combine(a, b);
    }
  };
  if (count < kWidth<A>) {
    *result = merge_lanes<A>(values, count, merge);
    return;
  }
  Value in_registers[kWidth<A>];
  MX_UNROLL for (int i = 0; i < kWidth<A>; ++i) in_registers[i] = values[i];
  *result = merge_lanes<A>(in_registers, Count<kWidth<A>>{}, merge);
}

// A heavy pass leaves memory idle, so it prefetches the next chunk and `writer`, the output that
// the op will write next. In a light one, the hardware's prefetcher does better alone.
template <class A, class Monoid, class Row, class AReader, class AWriter, class Add, class Done>
MX_NOINLINE void reduce_along(const Window& window, Row* states, AReader reader, AWriter writer,
                              Add add, Done done) {
  using Partial = typename Monoid::Partial;
  using Total = typename Monoid::Total;
  constexpr Effort effort = AReader::kEffort;
  constexpr int lanes = kWidth<A>, group = vectors_in_group<effort>(), step = group * lanes;
  // A group is summed by itself, as a tree where the monoid allows few roundings. A run of groups
  // is then summed plainly, and runs with compensation.
  using GroupSum = Chains<Monoid, (group > 1 && Monoid::kRoundings < 16) ? 2 : 1>;
  constexpr bool rounds = Monoid::kRoundings != kNeverRounds;
  constexpr int64_t run = (Monoid::kRoundings - GroupSum::roundings_for(group) + 1) * step;
  static_assert(run > 0);
  // A short row leaves room in the error bound for merging its lanes without compensation.
  constexpr int merges = std::countr_zero(unsigned{lanes});
  const bool plain = !rounds || window.full_size <= run - merges * step;

  AReader upcoming = is_heavy(effort) ? AReader::at_next_chunk(window) : reader;
  const RowEnds ends = window.row_ends();
  RowTail<A> tail(ends.size);
  for (int64_t first = 0, rows = window.rows; first < rows; first += lanes, ++states) {
    Partial partials[lanes];
    Total totals[lanes];
    const int count = std::min<int64_t>(lanes, rows - first);
    for (int lane = 0; lane < count; ++lane) {
      if (ends.limits) tail = RowTail<A>(ends(first + lane));
      const Row row = spread_lane<A>(*states, lane);
      Total total = Monoid::total_of(Monoid::neutral());
      Partial sum = Monoid::neutral();
      int64_t at = 0;
      const auto add_group = [&]() MX_LAMBDA {
        if constexpr (is_heavy(effort)) {
          upcoming.template prefetch<group>(0, at);
          writer.template prefetch<group>(0, at);
        }
        GroupSum terms;
        reader.template along<group>(
            at, at, [&](int i, auto&&... values) MX_LAMBDA { add(terms[i], row, values...); });
        sum = Monoid::combine(sum, terms.combined());
        at += step;
      };
      // A short run is unrolled, which only a light pass would notice.
      constexpr bool unrolls = effort == kLight && run <= 2 * step;
      if constexpr (unrolls) {
        MX_NO_UNROLL while (at + run < tail.size) {
          MX_UNROLL for (int i = 0; i < run / step; ++i) add_group();
          Monoid::fold(total, std::exchange(sum, Monoid::neutral()));
        }
      }
      for (const int64_t groups_end = tail.size & -step;;) {
        const int64_t run_end = at + run, stop = std::min(run_end, groups_end);
        MX_NO_UNROLL while (at < stop) add_group();
        if (!rounds || unrolls || run_end >= tail.size) break;
        Monoid::fold(total, std::exchange(sum, Monoid::neutral()));
      }
      if (at < tail.size) {
        GroupSum terms;
        const auto add_one = [&](Partial& partial, int64_t from) MX_LAMBDA {
          reader.template along<1>(
              from, at, [&](int, auto&&... values) MX_LAMBDA { add(partial, row, values...); });
        };
        if constexpr (group > 1) {
          MX_NO_UNROLL for (; at < tail.begin; at += lanes, terms.rotate()) add_one(terms[0], at);
        }
        if (at < tail.size) {
          Partial more = terms[0];
          add_one(more, tail.last);
          terms[0] = blend<A>(tail.unseen, more, terms[0]);
        }
        sum = Monoid::combine(sum, terms.combined());
      }
      if (plain) {
        partials[lane] = sum;
      } else if (tail.size <= run) {
        totals[lane] = Monoid::total_of(sum);
      } else {
        Monoid::fold(total, sum);
        totals[lane] = total;
      }
      reader.next_line();
      upcoming.next_line();
      writer.next_line();
    }
    Total merged;
    if (plain) {
      Partial partial;
      merge_rows<A, Monoid, false>(partials, count, &partial);
      merged = Monoid::total_of(partial);
    } else if constexpr (rounds) {
      merge_rows<A, Monoid, true>(totals, count, &merged);
    }
    done(*states, merged);
  }
}

template <class A, class Row, class AReader, class AWriter, class F>
MX_NOINLINE void map_along(const Window& window, const Row* states, AReader reader, AWriter writer,
                           F f) {
  constexpr int lanes = kWidth<A>, group = vectors_in_group<AReader::kEffort>();
  const RowEnds ends = window.row_ends();
  for (uint64_t line = 0, rows = window.rows; line < rows; ++line) {
    const Row row = spread_lane<A>(states[line / lanes], line % lanes);
    const auto write = [&]<int count>(Count<count>, int64_t at, int64_t stash_at) MX_LAMBDA {
      typename AWriter::Results results[count];
      reader.template along<count>(at, stash_at, [&](int i, auto... values) MX_LAMBDA {
        results[i] = writer.results(f(row, values...));
      });
      writer.put_along(at, results);
    };
    const int64_t end = ends(line), last = step_back<A>(end, end);
    int64_t at = 0;
    MX_NO_UNROLL for (; at + group * lanes <= end; at += group * lanes) {
      write(Count<group>{}, at, at);
    }
    MX_NO_UNROLL for (; at < end; at += lanes) write(Count<1>{}, std::min(at, last), at);
    reader.next_line();
    writer.next_line();
  }
}

}  // namespace mxops
