// The hot loops for rows that lie side by side in memory, one to a lane.
#pragma once

#include "cpu/pass.h"

namespace mxops {

// Calls visit(block, first row) for each vector of rows.
template <class A, class F>
MX_INLINE void sweep(int64_t rows, F visit) {
  for (int64_t b = 0, at = 0; at < rows; ++b, at += kWidth<A>) visit(b, step_back<A>(at, rows));
}

// Walks a few lines side by side: few enough for the prefetcher's streams and the cache's ways.
template <class A, class Row, class Monoid, class AReader, class Term, class Done>
__attribute__((noinline)) void reduce_across(const Window<A>& window, Row* states,
                                             const Monoid monoid, const AReader reader, Term term,
                                             Done done) {
  const int64_t size = window.size, rows = window.rows;
  auto* const totals = window.template row_scratch<typename Monoid::Total>();
  auto* const pending =
      reinterpret_cast<typename Monoid::Term*>(totals + ceil_div<int64_t>(rows, kWidth<A>));
  sweep<A>(rows, [&](int64_t b, int64_t) MX_LAMBDA {
    totals[b] = Monoid::start();
    pending[b] = Monoid::neutral();
  });

  // A light pass takes two groups in a sweep, which is one more rounding before the fold.
  constexpr int lines_per_sweep = AReader::kIsBusy ? 4 : 8;
  const int sweeps_per_fold = monoid.groups_per_fold - (lines_per_sweep > 4);
  const bool folds_at_once = Monoid::kRounds && sweeps_per_fold <= 1;
  int room = sweeps_per_fold;
  const auto take = [&]<int count>(Count<count>, int64_t line) MX_LAMBDA {
    if (Monoid::kRounds && !folds_at_once && room-- == 0) {
      sweep<A>(rows, [&](int64_t b, int64_t) MX_LAMBDA {
        Monoid::fold(totals[b], std::exchange(pending[b], Monoid::neutral()));
      });
      room = sweeps_per_fold - 1;
    }
    sweep<A>(rows, [&](int64_t b, int64_t at) MX_LAMBDA {
      const auto run =
          combine_all<Monoid>(reader.template across<count>(term, states[b], line, at));
      if (folds_at_once) {
        Monoid::fold(totals[b], run);
      } else {
        pending[b] = Monoid::combine(pending[b], run);
      }
    });
  };
  if constexpr (lines_per_sweep > 4) {
    in_steps_of<lines_per_sweep, 4, 1>(size, take);
  } else {
    in_steps_of<4, 1>(size, take);
  }

  sweep<A>(rows, [&](int64_t b, int64_t) MX_LAMBDA {
    auto total = totals[b];
    Monoid::fold(total, pending[b]);
    done(states[b], total);
  });
}

template <class A, class Row, class AReader, class F>
__attribute__((noinline)) void map_across(const Window<A>& window, const Row* states,
                                          const AReader reader, F value, const Matrix output) {
  const int64_t rows = window.rows;
  in_steps_of<4, 1>(window.size, [&]<int count>(Count<count>, int64_t line) MX_LAMBDA {
    sweep<A>(rows, [&](int64_t b, int64_t at) MX_LAMBDA {
      store_lines<typename AReader::Stored>(
          output, line, at, reader.template across<count>(value, states[b], line, at));
    });
  });
}

}  // namespace mxops
