// The tile for rows of a few elements: one vector of them, a row to a lane. The whole op runs on
// it at once, so their states stay in registers, and what the op never uses costs nothing.
#pragma once

#include "core/search.h"
#include "cpu/tile.h"

namespace mxops {

template <class AnOp, class AFormat>
class BlockTile {
  using Operands = OperandsOf<AnOp>;

 public:
  using A = typename AnOp::Scalar;
  using V = Vec<A>;
  using Int = ScalarOf<IntOf<V>>;
  using Input = typename AFormat::Input;
  using Output = typename AFormat::Output;

  // Runs the op on each vector of the rows that `window` is at.
  MX_FLATTEN static void run(const AnOp op, Window& window) {
    V stash[kShortRow];
    void* row_arrays[Operands::kSlots];
    Shared shared{.stash = {stash, kWidth<A>},
                  .row_arrays = row_arrays,
                  .size = window.size,
                  .rows = window.rows,
                  .position_step = Int(window.position_step),
                  .present = window.problem.present};
    MX_UNROLL for (int slot = kFirstInputSlot; slot < Operands::kFirstRowSlot; ++slot) {
      if (!window.problem.has(slot)) continue;
      shared.matrix[slot] =
          slot < Operands::kFirstOutputSlot ? window.input(slot) : window.output(slot);
    }
    for (int64_t first = 0; first < shared.rows; first += kWidth<A>) {
      BlockTile tile(window, shared, first);
      op.begin(tile);
      if (op.scans()) op.scan(tile);
      op.finish(tile);
      if constexpr (kHasMap<AnOp>) op.map(tile);
    }
    for (int slot = Operands::kFirstOutputSlot; slot < Operands::kFirstRowSlot; ++slot) {
      if (window.problem.has(slot)) window.commit_output(slot);
    }
  }

  template <class Operand>
  bool has(Operand) const {
    return shared_.present >> Operand::kSlot & 1;
  }
  static constexpr bool holds_whole_rows() { return true; }
  static constexpr bool keeps_stash() { return true; }

  template <class F>
  void each(F f) {
    f(row_);
  }

  template <class F>
  bool any(F holds) {
    return __builtin_expect(any_lane(holds(row_)), false);
  }

  // A slot's array lasts for the whole tile, so operands with planes go through it one at a time.
  template <Is<Role::kRowInput> Operand, class F>
  void load(Operand, F use, int plane = 0) {
    void*& values = shared_.row_arrays[Operand::kSlot];
    if (is_first() || Operand::kPlanes) values = load_rows<A>(window_, Operand::kSlot, plane);
    use(row_, with_plain_nans(mxops::load<A>(static_cast<const A*>(values) + at_)));
  }

  template <Is<Role::kRowOutput> Operand, class F>
  void store(Operand, F value, int plane = 0) {
    using Value = ScalarOf<decltype(value(row_))>;
    if constexpr (Operand::kPlanes) {
      Value lanes[kWidth<A>];
      mxops::store(lanes, value(row_));
      const int64_t count = std::min<int64_t>(kWidth<A>, shared_.rows);
      stage_out(window_.per_row(Operand::kSlot, plane).at(0, at_), 1, count, lanes, 0);
    } else {
      void*& values = shared_.row_arrays[Operand::kSlot];
      if (is_first()) values = row_array<Value>(window_, Operand::kSlot, 0);
      mxops::store(static_cast<Value*>(values) + at_, value(row_));
      if (is_last()) commit_rows(window_, Operand::kSlot, 0, static_cast<Value*>(values));
    }
  }

  template <class Monoid, Effort effort, class... Sources, class Add, class Done>
  void reduce(Monoid, Reads<effort, Sources...>, Add add, Done done) {
    constexpr int lines = effort == kRare ? 1 : 4;
    // Even a whole short row may be too many additions for the monoid.
    constexpr int64_t most_additions = kShortRow / lines + 2 * lines;
    constexpr int steps_per_fold =
        Monoid::kRoundings - SweepSum<Monoid, lines>::roundings_for(lines) + 1;
    const auto reader = reader_for<effort, Sources...>();
    auto pending = Monoid::neutral();
    int64_t line = 0;
    MX_NO_UNROLL for (; line < shared_.size % lines; ++line) {
      reader.template across<1>(line, 0,
                                [&](int, auto&&... values) { add(pending, row_, values...); });
    }
    auto total = Monoid::total_of(Monoid::neutral());
    bool has_folded = false;
    int room = steps_per_fold - (line > 0);
    MX_NO_UNROLL for (; line < shared_.size; line += lines) {
      if (Monoid::kRoundings < most_additions && room-- == 0) {
        Monoid::fold(total, std::exchange(pending, Monoid::neutral()));
        has_folded = true;
        room = steps_per_fold - 1;
      }
      pending = Monoid::combine(pending, add_lines<Monoid, lines>(reader, line, 0, row_, add));
    }
    has_folded ? Monoid::fold(total, pending) : void(total = Monoid::total_of(pending));
    done(row_, total);
  }

  template <NaNs nans, class Operand, class Done>
  void maximum(Operand input, Ranking<A> ranking, Done done) {
    maximum_by_reducing<nans>(*this, input, ranking, done);
  }

  template <class Operand, class Wanted, class Done>
  void find(Operand input, Wanted wanted, Done done) {
    find_by_reducing(*this, input, wanted, done);
  }

  template <class F>
  void count_taking_part(F use) {
    void*& counts = shared_.row_arrays[kPositionSlot];
    if (is_first()) counts = count_rows<Int>(window_);
    use(row_, mxops::load<Int>(static_cast<const Int*>(counts) + at_));
  }

  // The outputs are committed for all the blocks at once, so one block's word is not enough.
  template <class F>
  void maps_fills_to_fills(F) {}

  template <Effort effort, class... Sources, class... Outputs, class F>
  void map(Reads<effort, Sources...>, Writes<Outputs...>, F f) {
    const auto reader = reader_for<effort, Sources...>();
    const Writer<A, Output, sizeof...(Outputs)> writer{{from_here<Output>(Outputs::kSlot)...}};
    in_steps_of<4>(shared_.size, [&]<int count>(Count<count>, int64_t line) {
      map_lines<count>(reader, writer, line, 0, row_, f);
    });
  }

 private:
  struct Shared {
    Matrix matrix[Operands::kFirstRowSlot] = {};  // by slot
    Matrix stash;
    void** row_arrays;
    int64_t size, rows;
    Int position_step;
    uint32_t present;
  };

  BlockTile(Window& window, const Shared& shared, int64_t first)
      : window_(window), shared_(shared), first_(first), at_(step_back<A>(first, shared.rows)) {}

  bool is_first() const { return __builtin_expect(first_ == 0, false); }
  bool is_last() const { return __builtin_expect(first_ + kWidth<A> >= shared_.rows, false); }

  template <class T>
  Matrix from_here(int slot) const {
    return {shared_.matrix[slot].template at<T>(0, at_), shared_.matrix[slot].pitch};
  }

  template <Effort effort, class... Sources>
  auto reader_for() const {
    return Reader<A, Input, effort, Sources...>::from(
        [&](int slot) { return from_here<Input>(slot); }, shared_.stash, 0, shared_.position_step);
  }

  Window& window_;
  const Shared& shared_;
  const int64_t first_, at_;
  typename AnOp::template Row<V> row_{};
};

}  // namespace mxops
