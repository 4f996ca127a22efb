// The tile for rows of a few elements: one vector of them, a row to a lane. The whole op runs on
// it at once, so their states stay in registers, and what the op never uses costs nothing.
#pragma once

#include "cpu/pass.h"

namespace mxops {

template <class AnOp, class T>
class BlockTile {
 public:
  using A = typename AnOp::Scalar;
  using V = Vec<A>;
  using I = IntOf<V>;
  using Int = ScalarOf<I>;
  static constexpr int kLanes = kWidth<A>;

  // Runs the op on each vector of the rows that `window` is at. T is its shared_dtype.
  __attribute__((noinline)) MX_FLATTEN static void run(const AnOp op, Window<A>& window) {
    V stash[kShortRow];
    void* row_values[kSlots];
    const Shared shared{window.input(kInput, kDType<T>),
                        AnOp::kHasSecond ? window.input(kSecond, kDType<T>) : Matrix{},
                        AnOp::kHasMap ? window.output(kDType<T>) : Matrix{},
                        {stash, kLanes},
                        row_values,
                        window.size,
                        window.rows,
                        Int(window.position_step),
                        window.problem.bound};
    for (int64_t first = 0; first < shared.rows; first += kLanes) {
      BlockTile tile(window, shared, first);
      op.begin(tile);
      if (op.scans()) op.scan(tile);
      op.finish(tile);
      if constexpr (AnOp::kHasMap) op.map(tile);
    }
    if constexpr (AnOp::kHasMap) window.commit_output(kDType<T>);
  }

  bool has(int slot) const { return shared_.bound >> slot & 1; }
  static constexpr bool keeps_stash() { return true; }

  template <class F>
  void each(F f) {
    f(row_);
  }

  template <class F>
  bool any(F holds) {
    return __builtin_expect(any_lane(holds(row_)), false);
  }

  template <class F>
  void load(int slot, F use) {
    void*& values = shared_.row_values[slot];
    if (is_first()) values = window_.load_rows(slot, 0);
    use(row_, mxops::load<A>(static_cast<const A*>(values) + at_));
  }

  template <class F>
  void store(int slot, F value) {
    using Value = ScalarOf<decltype(value(row_))>;
    void*& values = shared_.row_values[slot];
    if (is_first()) values = window_.template row_target<Value>(slot, 0);
    mxops::store(static_cast<Value*>(values) + at_, value(row_));
    if (is_last()) window_.commit_rows(slot, 0, static_cast<Value*>(values));
  }

  template <class Monoid, int flags, class Term, class Done>
  void reduce(Monoid monoid, std::integral_constant<int, flags>, Term term, Done done) {
    const auto reader = reader_for<flags>();
    int64_t line = 0;
    auto rest = Monoid::neutral();
    for (; line < shared_.size % 4; ++line) {
      rest = Monoid::combine(rest, reader.template across<1>(term, row_, line, 0)(0));
    }
    auto total = Monoid::total_of(rest);
    if (line < shared_.size) {
      Accumulator<Monoid> sum(monoid);
      if (line > 0) sum.add(rest);
      for (; line < shared_.size; line += 4) {
        sum.add(combine_all<Monoid>(reader.template across<4>(term, row_, line, 0)));
      }
      total = sum.total();
    }
    done(row_, total);
  }

  template <int flags, class F>
  void map(std::integral_constant<int, flags>, F value) {
    const auto reader = reader_for<flags>();
    in_steps_of<4, 1>(shared_.size, [&]<int count>(Count<count>, int64_t line) {
      store_lines<T>(shared_.output, line, at_,
                     reader.template across<count>(value, row_, line, 0));
    });
  }

 private:
  struct Shared {
    Matrix input, second, output, stash;
    void** row_values;
    int64_t size, rows;
    Int position_step;
    uint32_t bound;
  };

  BlockTile(Window<A>& window, const Shared& shared, int64_t first)
      : window_(window), shared_(shared), first_(first), at_(step_back<A>(first, shared.rows)) {}

  bool is_first() const { return __builtin_expect(first_ == 0, false); }
  bool is_last() const { return __builtin_expect(first_ + kLanes >= shared_.rows, false); }

  template <int flags>
  Reader<A, T, flags> reader_for() const {
    const auto from_here = [&](const Matrix& all) { return Matrix{all.at<T>(0, at_), all.pitch}; };
    return {from_here(shared_.input), flags & kUseSecond ? from_here(shared_.second) : Matrix{},
            shared_.stash, 0, shared_.position_step};
  }

  Window<A>& window_;
  const Shared& shared_;
  const int64_t first_, at_;
  typename AnOp::template Row<V> row_{};
};

}  // namespace mxops
