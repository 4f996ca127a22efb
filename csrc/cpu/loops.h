// The four hot loops: reduce and map, along rows or across them. Row states are always held one
// row to a lane. Across keeps that arrangement; along takes each row in turn and merges its lanes.
#pragma once

#include "cpu/window.h"
#include "ops/op.h"

namespace mxops {

// The operands of one pass, all stored as T. A line is a row when along, a position when across.
template <class A, class T, int flags>
struct Reader {
  using V = Vec<A>;
  using I = IntOf<V>;
  using Int = ScalarOf<I>;
  using Stored = T;
  static constexpr int kLanes = kWidth<A>;
  static constexpr bool kIsBusy = flags & kBusy;

  Matrix input, second, stash;
  Int first_position, position_step;

  // For a pass that waits on memory, and so cannot run a whole chunk ahead.
  Lookahead just_ahead() const {
    return {static_cast<const char*>(input.data) + 2048, input.pitch * int64_t{sizeof(T)},
            sizeof(T)};
  }

  // f of `count` consecutive vectors of one row, or of `count` consecutive lines. All the loads
  // come before any store, which lets the compiler interleave the chains of arithmetic.
  template <bool kAlong, int count, class F, class Row>
  MX_INLINE auto apply(F& f, const Row& row, int64_t line, int64_t at) const {
    const auto address = [&](auto* data, int64_t pitch, int i) MX_LAMBDA {
      return data + (kAlong ? line * pitch + at + i * kLanes : (line + i) * pitch + at);
    };
    const auto read = [&](const Matrix& matrix, int i) MX_LAMBDA {
      return load<A>(address(static_cast<const T*>(matrix.data), matrix.pitch, i));
    };
    A* const stashed = static_cast<A*>(stash.data);
    const Int base = first_position + Int(kAlong ? at : line) * position_step;
    Several<decltype(f(row, std::declval<Element<V>&>())), count> results;
    V kept[count];
    MX_UNROLL for (int i = 0; i < count; ++i) {
      Element<V> element;
      if constexpr (flags & kUseInput) element.input = read(input, i);
      if constexpr (flags & kUseSecond) element.second = read(second, i);
      if constexpr (flags & kUseStash) element.stash = load<A>(address(stashed, stash.pitch, i));
      element.position =
          (kAlong ? lane_numbers<I>() + i * kLanes : splat<I>(i)) * position_step + base;
      results(i) = f(row, element);
      if constexpr (flags & kSetStash) kept[i] = element.stash;
    }
    if constexpr (flags & kSetStash) {
      MX_UNROLL for (int i = 0; i < count; ++i) store(address(stashed, stash.pitch, i), kept[i]);
    }
    return results;
  }
};

template <class A, class Term, class I>
MX_INLINE Term blend(I keep, const Term& term, const Term& otherwise) {
  using All = Fields<A, Term>;
  All all = bits_as<All>(term);
  MX_UNROLL for (int i = 0; i < All::kCount; ++i) {
    all.field[i] = keep ? all.field[i] : bits_as<All>(otherwise).field[i];
  }
  return bits_as<Term>(all);
}

template <class Monoid, class Term, int count>
MX_INLINE Term combine_all(const Several<Term, count>& terms) {
  if constexpr (count == 1) {
    return terms(0);
  } else {
    return Monoid::combine(Monoid::combine(terms(0), terms(1)),
                           Monoid::combine(terms(2), terms(3)));
  }
}

// A row's last vector steps back to end with the row, so no load or store is ever partial.
template <class A>
MX_INLINE int64_t step_back(int64_t at, int64_t end) {
  return std::max<int64_t>(std::min(at, end - kWidth<A>), 0);
}

template <class A, class Row, class Monoid, class AReader, class Term, class Done>
__attribute__((noinline)) void reduce_along(const Window<A>& window, Row* states,
                                            const Monoid monoid, const AReader reader, Term term,
                                            Done done) {
  using I = typename AReader::I;
  constexpr int lanes = kWidth<A>;
  const Lookahead lookahead = AReader::kIsBusy ? window.lookahead() : reader.just_ahead();
  for (int64_t first = 0; first < window.rows; first += lanes, ++states) {
    typename Monoid::Total totals[lanes];
    const int count = std::min<int64_t>(lanes, window.rows - first);
    for (int lane = 0; lane < lanes; ++lane) {
      auto total = Monoid::start();
      if (lane < count) {
        const Row row = spread_lane<A>(*states, lane);
        const int64_t line = first + lane, end = window.end_of(line);
        auto pending = Monoid::neutral();
        int room = monoid.groups_per_fold;
        const auto add = [&](const auto& group) MX_LAMBDA {
          if (Monoid::kRounds && room-- == 0) {
            Monoid::fold(total, pending);
            pending = group;
            room = monoid.groups_per_fold - 1;
          } else {
            pending = Monoid::combine(pending, group);
          }
        };
        int64_t at = 0;
        for (; at + 4 * lanes <= end; at += 4 * lanes) {
          lookahead.template fetch<4 * lanes * sizeof(typename AReader::Stored),
                                   AReader::kIsBusy ? 2 : 3>(line, at);
          add(combine_all<Monoid>(reader.template apply<true, 4>(term, row, line, at)));
        }
        for (; at < end; at += lanes) {
          const int64_t from = step_back<A>(at, end);
          const I unseen =
              (lane_numbers<I>() >= int(at - from)) & (lane_numbers<I>() < int(end - from));
          add(blend<A>(unseen, reader.template apply<true, 1>(term, row, line, from)(0),
                       Monoid::neutral()));
        }
        Monoid::fold(total, pending);
      }
      totals[lane] = total;
    }
    done(*states, merge_lanes<A, Monoid>(totals));
  }
}

template <class A, class Row, class AReader, class F>
__attribute__((noinline)) void map_along(const Window<A>& window, const Row* states,
                                         const AReader reader, F value, const Matrix output) {
  constexpr int lanes = kWidth<A>;
  for (int64_t line = 0; line < window.rows; ++line) {
    const Row row = spread_lane<A>(states[line / lanes], line % lanes);
    auto* const target = static_cast<typename AReader::Stored*>(output.data) + line * output.pitch;
    const int64_t end = window.end_of(line);
    int64_t at = 0;
    for (; at + 4 * lanes <= end; at += 4 * lanes) {
      const auto values = reader.template apply<true, 4>(value, row, line, at);
      MX_UNROLL for (int i = 0; i < 4; ++i) store(target + at + i * lanes, values(i));
    }
    for (; at < end; at += lanes) {
      const int64_t from = step_back<A>(at, end);
      store(target + from, reader.template apply<true, 1>(value, row, line, from)(0));
    }
  }
}

// Calls visit(block, first row) for each vector of rows.
template <class A, class F>
MX_INLINE void sweep(int64_t rows, F visit) {
  for (int64_t b = 0, at = 0; at < rows; ++b, at += kWidth<A>) visit(b, step_back<A>(at, rows));
}

inline constexpr int64_t kFewLines = 4;

// Walks a few lines side by side: few enough for the prefetcher's streams and the cache's ways.
template <class A, class Row, class Monoid, class AReader, class Term, class Done>
__attribute__((noinline)) void reduce_across(const Window<A>& window, Row* states,
                                             const Monoid monoid, const AReader reader, Term term,
                                             Done done) {
  const int64_t size = window.size, rows = window.rows;
  if (size >= 1 && size <= kFewLines) {
    // Too little work a row to pay for totals in memory.
    return sweep<A>(rows, [&](int64_t b, int64_t at) MX_LAMBDA {
      auto pair = Monoid::neutral(), earlier = pair;
      for (int64_t line = 0; line < size; ++line) {
        if (line == 2) std::swap(pair, earlier);
        pair = Monoid::combine(pair, reader.template apply<false, 1>(term, states[b], line, at)(0));
      }
      done(states[b], Monoid::total_of(Monoid::combine(earlier, pair)));
    });
  }
  auto* const totals = window.template row_values<typename Monoid::Total>();
  auto* const pending =
      reinterpret_cast<typename Monoid::Term*>(totals + ceil_div<int64_t>(rows, kWidth<A>));
  const bool folds_each_group = Monoid::kRounds && monoid.groups_per_fold == 1;
  sweep<A>(rows, [&](int64_t b, int64_t) MX_LAMBDA {
    totals[b] = Monoid::start();
    pending[b] = Monoid::neutral();
  });

  int64_t line = 0;
  int room = monoid.groups_per_fold;
  const auto take = [&]<int groups, int count>(Several<char, groups>,
                                               Several<char, count>) MX_LAMBDA {
    for (; line + groups * count <= size; line += groups * count) {
      if (Monoid::kRounds && !folds_each_group && room-- == 0) {
        sweep<A>(rows, [&](int64_t b, int64_t) MX_LAMBDA {
          Monoid::fold(totals[b], pending[b]);
          pending[b] = Monoid::neutral();
        });
        room = monoid.groups_per_fold - 1;
      }
      sweep<A>(rows, [&](int64_t b, int64_t at) MX_LAMBDA {
        typename Monoid::Term group[groups];
        MX_UNROLL for (int g = 0; g < groups; ++g) {
          group[g] = combine_all<Monoid>(
              reader.template apply<false, count>(term, states[b], line + g * count, at));
        }
        if (folds_each_group) {
          auto total = totals[b];
          MX_UNROLL for (int g = 0; g < groups; ++g) Monoid::fold(total, group[g]);
          totals[b] = total;
        } else {
          pending[b] = Monoid::combine(
              pending[b], groups == 2 ? Monoid::combine(group[0], group[groups - 1]) : group[0]);
        }
      });
    }
  };
  if constexpr (!AReader::kIsBusy) take(Several<char, 2>{}, Several<char, 4>{});
  take(Several<char, 1>{}, Several<char, 4>{});
  take(Several<char, 1>{}, Several<char, 1>{});

  sweep<A>(rows, [&](int64_t b, int64_t) MX_LAMBDA {
    auto total = totals[b];
    Monoid::fold(total, pending[b]);
    done(states[b], total);
  });
}

template <class A, class Row, class AReader, class F>
__attribute__((noinline)) void map_across(const Window<A>& window, const Row* states,
                                          const AReader reader, F value, const Matrix output) {
  const int64_t size = window.size, rows = window.rows;
  auto* const target = static_cast<typename AReader::Stored*>(output.data);
  int64_t line = 0;
  const auto take = [&]<int count>(std::integral_constant<int, count>) MX_LAMBDA {
    for (; line + count <= size; line += count) {
      sweep<A>(rows, [&](int64_t b, int64_t at) MX_LAMBDA {
        const auto values = reader.template apply<false, count>(value, states[b], line, at);
        MX_UNROLL for (int i = 0; i < count; ++i)
            store(target + (line + i) * output.pitch + at, values(i));
      });
    }
  };
  take(std::integral_constant<int, 4>{});
  take(std::integral_constant<int, 1>{});
}

}  // namespace mxops
