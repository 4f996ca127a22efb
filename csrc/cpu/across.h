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

  int64_t line = 0;
  int room = monoid.groups_per_fold;
  const auto take = [&]<int groups, int count>(Several<char, groups>,
                                               Several<char, count>) MX_LAMBDA {
    // Two groups are as many as the strictest bound allows in a run.
    const bool folds_at_once = Monoid::kRounds && monoid.groups_per_fold <= kWithin2Eps;
    for (; line + groups * count <= size; line += groups * count) {
      if (Monoid::kRounds && !folds_at_once && room-- == 0) {
        sweep<A>(rows, [&](int64_t b, int64_t) MX_LAMBDA {
          Monoid::fold(totals[b], pending[b]);
          pending[b] = Monoid::neutral();
        });
        room = monoid.groups_per_fold - 1;
      }
      sweep<A>(rows, [&](int64_t b, int64_t at) MX_LAMBDA {
        const auto group = [&](int g) MX_LAMBDA {
          return combine_all<Monoid>(
              reader.template across<count>(term, states[b], line + g * count, at));
        };
        auto run = group(0);
        if constexpr (groups == 2) run = Monoid::combine(run, group(1));
        if (folds_at_once) {
          Monoid::fold(totals[b], run);
        } else {
          pending[b] = Monoid::combine(pending[b], run);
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
        const auto values = reader.template across<count>(value, states[b], line, at);
        MX_UNROLL for (int i = 0; i < count; ++i)
            store(target + (line + i) * output.pitch + at, values(i));
      });
    }
  };
  take(std::integral_constant<int, 4>{});
  take(std::integral_constant<int, 1>{});
}

}  // namespace mxops
