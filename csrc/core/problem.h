// What a back end is given: raw pointers and a simplified layout, with no torch types.
#pragma once

#include "core/dtype.h"

namespace mxops {

// A row is all the elements that share one index along the kept axes.
enum Slot : int {
  // One value an element.
  kInput,
  kSecond,  // an incoming gradient, or class weights
  kOutput,
  kMask,
  kPosition,  // has strides but no data: an element's offset is its index within its row
  // One value a row.
  kLength,
  kTemperature,
  kIndex,
  kRowValue,
  kRowSecond,
  kRowResult,
  kStats,  // several planes
  kDivisor,
  kSlots
};
inline constexpr int kElementSlots = kLength;

// Axes left after merging. torch's own CUDA kernels have the same limit.
inline constexpr int kMaxAxes = 25;

struct Operand {
  void* data;
  double fill;    // read, or written, at positions that `length` and `mask` leave out
  int64_t plane;  // stride between planes
  int64_t stride[kMaxAxes];
  DType dtype;
};

// Axes [0, reduced) are reduced and [reduced, axes) are kept. Each group has at least one axis,
// and runs from the input's smallest stride to its largest.
struct Problem {
  int reduced;
  int axes;
  uint32_t bound;  // bit set of the slots in use
  int64_t row_count;
  int64_t row_size;
  int64_t size[kMaxAxes];
  Operand operand[kSlots];

  MX_INLINE bool has(int slot) const { return bound >> slot & 1; }
  MX_INLINE int64_t stride(int slot, int axis) const { return operand[slot].stride[axis]; }

  // Whether the input's fastest axis is a reduced one.
  bool rows_are_innermost() const {
    if (size[0] <= 1 || size[reduced] == 1) return size[0] > 1;
    return spacing(stride(kInput, 0)) <= spacing(stride(kInput, reduced));
  }

  // An expanded axis (stride 0) counts as the slowest.
  static uint64_t spacing(int64_t stride) { return static_cast<uint64_t>(stride) - 1; }
};

template <class T>
MX_INLINE T ceil_div(T count, T divisor) {
  return (count + divisor - 1) / divisor;
}

}  // namespace mxops
