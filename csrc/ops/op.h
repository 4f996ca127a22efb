// An op is the maths of one kernel, with no loops. Each back end cuts the problem into tiles of
// some rows by a chunk of their elements, and calls:
//
//   begin(tile)   load what is known about each row
//   scan(tile)    reduce one chunk into the row's state
//   merge(a, b)   add the state of the chunks after a's to a
//   finish(tile)  derive and store what follows from the whole row
//   map(tile)     write one chunk of the elementwise output
//
// Row<V> holds the state; its fields are all V or IntOf<V>. docs/architecture.md lists the tile's
// methods. Ops never see `length` or `mask`: left-out positions read as the operand's fill value.
#pragma once

#include "core/problem.h"
#include "math/monoids.h"

namespace mxops {

// What one pass over a chunk touches.
enum Use : int {
  kUseInput = 1,
  kUseSecond = 2,
  kUseStash = 4,
  kSetStash = 8,
  kRare = 16,  // not worth a copy of the loop for each dtype
  kBusy = 32,  // long on arithmetic: it prefetches further ahead, and is unrolled less
};
template <int flags>
inline constexpr std::integral_constant<int, flags> uses{};

template <class V>
struct Element {
  V input, second;
  V stash;  // carried from one pass over a chunk to the next
  IntOf<V> position;
};

// Values of Sums::groups_per_fold, by the error that the result may have.
inline constexpr int kWithin2Eps = 2, kWithin8Eps = 6, kWithin32Eps = 16;
inline constexpr int kWithin16Bits = 64;

// Defaults. A is the type that the op computes in.
template <class A>
struct Op {
  using Scalar = A;
  static constexpr bool kHasSecond = false;
  static constexpr bool kHasMap = false;
  // Whether padding a row with the input's fill value changes nothing.
  static constexpr bool kFillIsNeutral = true;
  static constexpr bool kRereads = true;  // whether it passes over a chunk more than once

  // Whether the CPU may run every step at once on rows of a few elements. That suits a quick
  // `finish`, and the tile then offers only each, any, reduce, map, and load and store without
  // planes.
  static constexpr bool kRunsInRegisters = true;

  MX_INLINE bool scans() const { return true; }
  template <class Tile>
  MX_INLINE void begin(Tile&) const {}
};

// Defined by each back end, for the ops in ops/list.h.
template <class AnOp>
void run(const AnOp& op, const Problem& problem);

}  // namespace mxops
