// The tiles that ops see on the CPU: their row states, one row to a lane, and passes over a chunk.
#pragma once

#include "cpu/across.h"
#include "cpu/along.h"
#include "cpu/row_operands.h"
#include "cpu/search.h"

namespace mxops {

// store_result cannot round a NaN that has low bits set, so none may come in through a row operand.
template <class V>
MX_INLINE V with_plain_nans(V v) {
  if constexpr (std::is_same_v<ScalarOf<V>, float>) return is_nan(v) ? splat<V>(kNaN<float>) : v;
  return v;
}

// What `begin` and `finish` need. It is the same for every format.
template <class AnOp>
class RowTile {
 public:
  using A = typename AnOp::Scalar;
  using V = Vec<A>;
  using I = IntOf<V>;
  using Int = ScalarOf<I>;
  using Row = typename AnOp::template Row<V>;

  explicit RowTile(Window& window)
      : window_(window), states_(static_cast<Row*>(window.row_states(0))), blocks_(window.blocks) {}

  template <class Operand>
  bool has(Operand) const {
    return window_.problem.has(Operand::kSlot);
  }
  bool holds_whole_rows() const { return window_.tiling.chunks == 1; }

  // Field by field, or the compiler would call memset for these few vectors.
  void clear() {
    V zero{};
    asm("" : "+m"(zero));
    each_block([&](int64_t b) MX_LAMBDA {
      Fields<A, Row> fields;
      MX_UNROLL for (V& field : fields.field) field = zero;
      states_[b] = bits_as<Row>(fields);
    });
  }

  template <class F>
  void each(F f) {
    each_block([&](int64_t b) MX_LAMBDA { f(states_[b]); });
  }

  template <class F>
  bool any(F holds) {
    I found{};
    each_block([&](int64_t b) MX_LAMBDA {
      const Int rows_left = window_.rows - window_.first_row_of(b);
      found |= holds(states_[b]) & (lane_numbers<I>() < rows_left);
    });
    return any_lane(found);
  }

  template <Is<Role::kRowInput> Operand, class F>
  void load(Operand, F use, int plane = 0) {
    hand_out(load_rows<A>(window_, Operand::kSlot, plane),
             [&](Row& row, V values) MX_LAMBDA { use(row, with_plain_nans(values)); });
  }

  template <Is<Role::kRowOutput> Operand, class F>
  void store(Operand, F value, int plane = 0) {
    using Value = ScalarOf<decltype(value(*states_))>;
    Value* const values = collect(value, row_array<Value>(window_, Operand::kSlot, plane));
    commit_rows(window_, Operand::kSlot, plane, values);
  }

  template <Is<Role::kRowInput> Operand, class F>
  void load_index(Operand, int64_t ignore_index, F use) {
    hand_out(load_indices<Int>(window_, Operand::kSlot, ignore_index), use);
  }

  template <class Operand, class Where, class F>
  void gather(Operand, Where position_of, F use) {
    hand_out(gather_rows<A>(window_, Operand::kSlot, collect(position_of, scratch<Int>())),
             [&](Row& row, V values) MX_LAMBDA { use(row, with_plain_nans(values)); });
  }

  template <class Where, class F>
  void where_left_out(Where position_of, F use) {
    if (!window_.problem.has(kLengthSlot) && !window_.problem.has(kMaskSlot)) return;
    Int* const values = collect(position_of, scratch<Int>());
    for (int64_t row = 0; row < window_.rows; ++row) {
      values[row] = values[row] >= 0 && !window_.takes_part(row, values[row]) ? -1 : 0;
    }
    hand_out(values, use);
  }

  template <class F>
  void skip(F holds) {
    if (!any(holds)) return;
    const Int* const flags = collect(holds, scratch<Int>());
    for (int64_t row = 0; row < window_.rows; ++row) {
      if (flags[row]) window_.skip_row(row);
    }
  }

 protected:
  template <class F>
  MX_INLINE void each_block(F f) const {
    MX_NO_UNROLL for (int64_t b = 0; b < blocks_; ++b) f(b);
  }

  template <class T>
  T* scratch() const {
    return static_cast<T*>(window_.pass_scratch());
  }

  // Calls use(state, its rows' values), given one value for each row.
  template <class T, class F>
  MX_INLINE void hand_out(const T* values, F use) {
    each_block([&](int64_t b) MX_LAMBDA {
      use(states_[b], mxops::load<T>(values + window_.first_row_of(b)));
    });
  }

  // The reverse.
  template <class F, class T>
  MX_INLINE T* collect(F value, T* values) {
    each_block([&](int64_t b) MX_LAMBDA {
      mxops::store(values + window_.first_row_of(b), value(states_[b]));
    });
    return values;
  }

  Window& window_;
  Row* const states_;
  const int64_t blocks_;
};

// Adds what `scan` and `map` need, for element operands that are stored in AFormat.
template <class AnOp, class AFormat>
class ChunkTile : public RowTile<AnOp> {
  using Base = RowTile<AnOp>;
  using Base::states_, Base::window_;
  using Operands = OperandsOf<AnOp>;

 public:
  using Base::Base;
  using typename Base::A, typename Base::V, typename Base::I, typename Base::Int;
  using Input = typename AFormat::Input;
  using Output = typename AFormat::Output;

  bool keeps_stash() const { return this->holds_whole_rows(); }

  template <class Monoid, Effort effort, class... Sources, class Add, class Done>
  void reduce(Monoid, Reads<effort, Sources...>, Add add, Done done) {
    const auto reader = Reader<A, Input, effort, Sources...>::at_chunk(window_);
    if (window_.tiling.along) {
      reduce_along<A, Monoid>(window_, states_, reader, coming_output(), add, done);
    } else {
      reduce_across<A, Monoid>(window_, states_, reader, add, done);
    }
  }

  template <NaNs nans, IsElementInput Operand, class Done>
  void maximum(Operand, Ranking<A> ranking, Done done) {
    V* const keys = static_cast<V*>(window_.slot_scratch(Operand::kSlot));
    find_maxima<A, Input, nans>(window_, Operand::kSlot, ranking, keys);
    this->each_block([&](int64_t b) MX_LAMBDA { done(states_[b], keys[b]); });
  }

  template <IsElementInput Operand, class Wanted, class Done>
  void find(Operand, Wanted wanted, Done done) {
    V* const values = static_cast<V*>(window_.slot_scratch(Operand::kSlot));
    this->each_block([&](int64_t b) MX_LAMBDA { values[b] = wanted(states_[b]); });
    find_positions<A, Input>(window_, Operand::kSlot, values);
    this->each_block([&](int64_t b) MX_LAMBDA { done(states_[b], I(values[b])); });
  }

  // use(row, how many of the chunk's positions `length` and `mask` leave in).
  template <class F>
  void count_taking_part(F use) {
    this->hand_out(count_rows<Int>(window_), use);
  }

  template <class F>
  void maps_fills_to_fills(F holds) {
    if (!window_.is_masked()) return;
    results_hold_fills_ = !this->any([&](auto& row) MX_LAMBDA { return holds(row) == 0; });
  }

  template <Effort effort, class... Sources, class... Outputs, class F>
  void map(Reads<effort, Sources...>, Writes<Outputs...>, F f) {
    const auto reader = Reader<A, Input, effort, Sources...>::at_chunk(window_);
    const Writer<A, Output, sizeof...(Outputs)> writer{{window_.output(Outputs::kSlot)...}};
    if (window_.tiling.along) {
      map_along<A>(window_, states_, reader, writer, f);
    } else {
      map_across<A>(window_, states_, reader, writer, f);
    }
    (window_.commit_output(Outputs::kSlot, results_hold_fills_), ...);
  }

  template <Is<Role::kElementOutput> Operand, class Where, class F>
  void scatter(Operand, Where position_of, F value) {
    A* const values = this->collect(value, static_cast<A*>(window_.slot_scratch(Operand::kSlot)));
    scatter_rows(window_, Operand::kSlot, this->collect(position_of, this->template scratch<Int>()),
                 values);
  }

 private:
  // Long rows are mapped much later. Their stash stands in, since it is in the cache or unused.
  auto coming_output() const {
    if constexpr (kHasMap<AnOp>) {
      const Matrix first =
          keeps_stash() ? window_.output(Operands::kFirstOutputSlot) : window_.stash();
      return Writer<A, Output, 1>{{first}};
    } else {
      return NoWriter{};
    }
  }

  bool results_hold_fills_ = false;
};

}  // namespace mxops
