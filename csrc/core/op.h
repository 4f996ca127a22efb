// An op is the maths of one kernel, with no loops. Each back end cuts the problem into tiles of
// some rows by a chunk of their elements, and calls:
//
//   begin(tile)   load what is known about each row
//   scan(tile)    reduce one chunk into the row's state, replacing what an earlier scan left there
//   merge(a, b)   add the state of other chunks of the row to a
//   finish(tile)  derive and store what follows from the whole row
//   map(tile)     write one chunk of the elementwise outputs
//
// Row<V> is a row's state. It starts as zeros, and its fields are all V or IntOf<V>. V is a scalar
// in a CUDA thread and a vector on the CPU. docs/architecture.md lists the tile's methods.
// Ops never see `length` or `mask`: a position that takes no part reads as the operand's fill.
#pragma once

#include "core/format.h"
#include "math/monoids.h"

namespace mxops {

// Besides its op's element inputs, a pass can be handed these.
struct Position {};  // IntOf<V>: the element's index within its row
struct NewStash {};  // V&: a value to keep for later passes over this chunk
struct Stash {};     // V: that value. Only where tile.keeps_stash().
inline constexpr Position kPosition{};
inline constexpr NewStash kNewStash{};
inline constexpr Stash kStash{};

enum Effort {
  kLight,      // waits on memory
  kHeavy,      // long on arithmetic, so it has time to fetch what comes next
  kVeryHeavy,  // so long that two vectors at a time keep a processor busy
  kRare,       // seldom runs, so small code matters more than speed
};

constexpr bool is_heavy(Effort effort) { return effort == kHeavy || effort == kVeryHeavy; }

// What a pass hands to its function, in order, and where it puts the results.
template <Effort effort, class... Sources>
struct Reads {};
template <class... Outputs>
struct Writes {};

template <Effort effort = kLight, class... Sources>
MX_INLINE Reads<effort, Sources...> reads(Sources...) {
  return {};
}

template <Is<Role::kElementOutput>... Outputs>
MX_INLINE Writes<Outputs...> writes(Outputs...) {
  return {};
}

// A function for tile.reduce, with a quicker one that gives the same for elements below the result
// of the latest tile.maximum. A back end is free to ignore that.
template <class Add, class Quicker>
struct WithShortcut : Add {
  Quicker below_maximum;
};
template <class Add, class Quicker>
WithShortcut(Add, Quicker) -> WithShortcut<Add, Quicker>;

// Such a tile keeps its stash in registers, so that even a cheap value is worth keeping.
template <class Tile>
concept StashIsFree = Tile::kStashIsFree;

// Defaults. A is the type that the op computes in.
template <class A>
struct Op {
  using Scalar = A;
  using Formats = UsualFormats<A>;
  static constexpr bool kRereads = true;  // whether it usually passes over a chunk more than once

  static constexpr Effort kEffort = kLight;  // of the pass that takes longest

  // Whether the CPU may run every step at once on rows of a few elements. That suits a quick
  // `finish`, and the tile then has none of the methods that address single positions.
  static constexpr bool kRunsInRegisters = true;

  MX_INLINE bool scans() const { return true; }
  template <class Tile>
  MX_INLINE void begin(Tile&) const {}
};

template <class AnOp>
using OperandsOf = std::remove_const_t<decltype(AnOp::kOperands)>;
template <class AnOp>
inline constexpr bool kHasMap = OperandsOf<AnOp>::kElementOutputs > 0;

// What tile.holds_whole_rows() said throughout a run.
enum class Schedule { kWholeRows, kInChunks };

// Each back end defines this, and compiles it for the ops in ops/list.h.
template <class AnOp>
Schedule run(const AnOp& op, const Problem& problem);

}  // namespace mxops
