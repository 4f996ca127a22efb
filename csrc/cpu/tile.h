// The tile that ops see on the CPU: their row states, one row to a lane, and passes over a chunk.
#pragma once

#include "cpu/across.h"
#include "cpu/along.h"

namespace mxops {

template <class A, class Row>
class CpuTile {
 public:
  using V = Vec<A>;
  using I = IntOf<V>;
  using Int = ScalarOf<I>;
  static constexpr int kLanes = kWidth<A>;

  CpuTile(const Problem& problem, const Tiling& tiling)
      : window(problem, tiling), states(static_cast<Row*>(window.row_states(0))) {}

  void seek(int64_t tile) {
    window.seek_tile(tile);
    blocks = ceil_div<int64_t>(window.rows, kLanes);
    // Across, the last block steps back over rows already covered, so that it reads no further.
    last_start_ = window.tiling.along ? window.rows : step_back<A>(window.rows, window.rows);
    for (int64_t b = 0; b < blocks; ++b) {
      MX_UNROLL for (int i = 0; i < Fields<A, Row>::kCount; ++i) {
        store_bytes(reinterpret_cast<V*>(states + b) + i, V{});
      }
    }
  }

  bool has(int slot) const { return window.problem.has(slot); }
  int64_t row_size() const { return window.problem.row_size; }
  bool keeps_stash() const { return window.tiling.chunks == 1; }

  template <class F>
  void each(F f) {
    for (int64_t b = 0; b < blocks; ++b) f(states[b]);
  }

  template <class F>
  bool any(F holds) {
    I found{};
    for (int64_t b = 0; b < blocks; ++b) {
      found |= holds(states[b]) & (lane_numbers<I>() < Int(window.rows - start_of(b)));
    }
    return any_lane(found);
  }

  template <class F>
  void load(int slot, F use, int plane = 0) {
    hand_out(window.load_rows(slot, plane), use);
  }

  template <class F>
  void store(int slot, F value, int plane = 0) {
    auto* const values =
        window.template row_target<ScalarOf<decltype(value(*states))>>(slot, plane);
    for (int64_t b = 0; b < blocks; ++b) mxops::store(values + start_of(b), value(states[b]));
    window.commit_rows(slot, plane, values);
  }

  template <class Narrow, class F>
  void load_integer(int slot, Narrow narrow, F use) {
    const int64_t* const wide = window.load_integers(slot);
    Int* const values = window.template row_scratch<Int>();
    for (int64_t row = 0, rows = window.rows; row < rows; ++row) values[row] = narrow(wide[row]);
    hand_out(values, use);
  }

  template <class Where, class F>
  void gather(int slot, Where position_of, F use) {
    Int* const positions = window.template row_scratch<Int>();
    for (int64_t b = 0; b < blocks; ++b)
      mxops::store(positions + start_of(b), position_of(states[b]));
    hand_out(window.gather(slot, positions), use);
  }

  // Leaves out every position of the rows for which `holds`.
  template <class F>
  void skip(F holds) {
    if (!any(holds)) return;
    window.limit_rows();
    for (int64_t b = 0; b < blocks; ++b) {
      Int* const limits = window.limits() + start_of(b);
      mxops::store(limits, holds(states[b]) ? I{} : mxops::load<Int>(limits));
    }
  }

  template <class F>
  void occupancy(F use) {
    Int* const flags = window.template row_scratch<Int>();
    for (int64_t row = 0; row < window.rows; ++row) flags[row] = window.is_occupied(row);
    hand_out(flags, use);
  }

  template <class Monoid, int flags, class Term, class Done>
  void reduce(Monoid monoid, std::integral_constant<int, flags>, Term term, Done done) {
    with_reader<flags, false>([&](const auto& reader, DType) {
      if (window.tiling.along) {
        reduce_along(window, states, monoid, reader, term, done);
      } else {
        reduce_across(window, states, monoid, reader, term, done);
      }
    });
  }

  template <int flags, class F>
  void map(std::integral_constant<int, flags>, F value) {
    with_reader<flags, true>([&](const auto& reader, DType dtype) {
      if (window.tiling.along) {
        map_along(window, states, reader, value, window.output(dtype));
      } else {
        map_across(window, states, reader, value, window.output(dtype));
      }
      window.commit_output(dtype);
    });
  }

  Window<A> window;
  Row* const states;
  int64_t blocks;

 private:
  template <int flags, bool kWrites, class F>
  MX_INLINE void with_reader(F run) {
    using Stored = std::conditional_t<(flags & kRare) != 0, Types<A>, FusedTypes<A>>;
    const DType dtype = flags & kRare
                            ? kDType<A>
                            : window.shared_dtype(flags & kUseInput, flags & kUseSecond, kWrites);
    const Matrix input = flags & kUseInput ? window.input(kInput, dtype) : Matrix{};
    const Matrix second = flags & kUseSecond ? window.input(kSecond, dtype) : Matrix{};
    visit(Stored{}, dtype, [&]<class T>(T) {
      run(Reader<A, T, flags>{input, second, window.stash(), Int(window.first_position),
                              Int(window.position_step)},
          dtype);
    });
  }

  int64_t start_of(int64_t block) const { return std::min(block * kLanes, last_start_); }

  // Calls use(state, its rows' values), given one value for each row.
  template <class T, class F>
  MX_INLINE void hand_out(const T* values, F& use) {
    for (int64_t b = 0; b < blocks; ++b) use(states[b], mxops::load<T>(values + start_of(b)));
  }

  int64_t last_start_;
};

}  // namespace mxops
