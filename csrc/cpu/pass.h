// What every hot loop is made of: reading a few vectors of a chunk, and adding up their terms.
#pragma once

#include "cpu/shuffle.h"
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

  MX_INLINE void next_line() {
    input.data = input.at<T>(1, 0);
    second.data = second.at<T>(1, 0);
    stash.data = stash.at<A>(1, 0);
  }

  // A pass that waits on memory cannot run a whole chunk ahead.
  Lookahead lookahead(const Window<A>& window) const {
    if (kIsBusy) return window.lookahead();
    return {static_cast<const char*>(input.data) + kJustAhead, input.pitch * int64_t{sizeof(T)},
            sizeof(T)};
  }

  // Fetches what will follow the four vectors at `at`.
  MX_INLINE void prefetch(const Lookahead& lookahead, int64_t at) const {
    // A light pass over wide elements keeps the memory system full by itself.
    if (!kIsBusy && sizeof(T) >= 4) return;
    MX_UNROLL for (size_t i = 0; i < 4 * kLanes * sizeof(T); i += kCacheLine) {
      __builtin_prefetch(lookahead.data + at * lookahead.element_bytes + i, 0, kIsBusy ? 2 : 3);
      if constexpr (flags & kUseSecond) {
        __builtin_prefetch(reinterpret_cast<char*>(second.at<T>(0, at)) + kJustAhead + i);
      }
    }
  }

  // f of `count` consecutive vectors of the first line.
  template <int count, class F, class Row>
  MX_INLINE auto along(F& f, const Row& row, int64_t at) const {
    return apply<true, count>(f, row, 0, at);
  }

  // f of `count` consecutive positions of one vector of rows.
  template <int count, class F, class Row>
  MX_INLINE auto across(F& f, const Row& rows, int64_t line, int64_t at) const {
    return apply<false, count>(f, rows, line, at);
  }

 private:
  static constexpr int kJustAhead = 2048;  // bytes

  // All the loads come before any store, which lets the compiler interleave the arithmetic.
  template <bool kAlong, int count, class F, class Row>
  MX_INLINE auto apply(F& f, const Row& row, int64_t line, int64_t at) const {
    const auto address = [&]<class U>(U, const Matrix& matrix, int i) MX_LAMBDA {
      return kAlong ? matrix.at<U>(line, at + i * kLanes) : matrix.at<U>(line + i, at);
    };
    const Int base = first_position + Int(kAlong ? at : line) * position_step;
    Several<decltype(f(row, std::declval<Element<V>&>())), count> results;
    V kept[count];
    MX_UNROLL for (int i = 0; i < count; ++i) {
      Element<V> element;
      if constexpr (flags & kUseInput) element.input = load<A>(address(T{}, input, i));
      if constexpr (flags & kUseSecond) element.second = load<A>(address(T{}, second, i));
      if constexpr (flags & kUseStash) element.stash = load<A>(address(A{}, stash, i));
      element.position =
          (kAlong ? lane_numbers<I>() + i * kLanes : splat<I>(i)) * position_step + base;
      results(i) = f(row, element);
      if constexpr (flags & kSetStash) kept[i] = element.stash;
    }
    if constexpr (flags & kSetStash) {
      MX_UNROLL for (int i = 0; i < count; ++i) store(address(A{}, stash, i), kept[i]);
    }
    return results;
  }
};

// Pairwise.
template <class Monoid, int first = 0, int span = 0, class Term, int count>
MX_INLINE Term combine_all(const Several<Term, count>& terms) {
  constexpr int half = (span ? span : count) / 2;
  if constexpr (half == 0) {
    return terms(first);
  } else {
    return Monoid::combine(combine_all<Monoid, first, half>(terms),
                           combine_all<Monoid, first + half, half>(terms));
  }
}

template <class T, class V, int count>
MX_INLINE void store_lines(const Matrix& output, int64_t line, int64_t at,
                           const Several<V, count>& values) {
  MX_UNROLL for (int i = 0; i < count; ++i) store(output.at<T>(line + i, at), values(i));
}

// Covers [0, end) with calls of f(Count<step>, first), taking each step for as long as it fits.
template <int... steps, class F>
MX_INLINE void in_steps_of(int64_t end, F f) {
  int64_t first = 0;
  const auto take = [&](auto step) MX_LAMBDA {
    for (; first + step <= end; first += step) f(step, first);
  };
  (take(Count<steps>{}), ...);
}

// Folds groups of terms into a total, as often as the monoid asks.
template <class Monoid>
class Accumulator {
 public:
  MX_INLINE explicit Accumulator(Monoid monoid) : run_(monoid.groups_per_fold), room_(run_) {}

  MX_INLINE void add(const typename Monoid::Term& group) {
    if (Monoid::kRounds && room_-- == 0) {
      Monoid::fold(total_, pending_);
      pending_ = group;
      room_ = run_ - 1;
    } else {
      pending_ = Monoid::combine(pending_, group);
    }
  }

  MX_INLINE typename Monoid::Total total() {
    Monoid::fold(total_, pending_);
    return total_;
  }

  // All that was added, as long as that is no more than one fold's worth.
  MX_INLINE typename Monoid::Term unfolded() const { return pending_; }

 private:
  typename Monoid::Term pending_ = Monoid::neutral();
  typename Monoid::Total total_ = Monoid::start();
  int run_, room_;
};

}  // namespace mxops
