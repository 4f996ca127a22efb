// One thread's view of the operands at the current tile and chunk. It hands out matrices whose
// lanes are contiguous: the tensor itself where it can, and otherwise a staged copy, with the
// positions that `length` and `mask` leave out replaced by the operand's fill value.
#pragma once

#include <algorithm>

#include "cpu/runtime.h"
#include "cpu/simd.h"
#include "cpu/staging.h"
#include "cpu/tiling.h"

namespace mxops {

struct Matrix {
  void* data;
  int64_t pitch;  // in elements

  template <class T>
  MX_INLINE T* at(int64_t line, int64_t lane) const {
    return static_cast<T*>(data) + line * pitch + lane;
  }
};

// Input to prefetch.
struct Lookahead {
  const char* data;
  int64_t line_bytes, element_bytes;

  MX_INLINE void next_line() { data += line_bytes; }
};

// Along: how many of the chunk's positions each row reaches. The loops stop there, unstaged.
template <class A>
struct RowEnds {
  const SameWidthInt<A>* limits;  // null if every row reaches them all
  int64_t start, size;

  MX_INLINE int64_t operator()(int64_t row) const {
    return limits ? std::clamp<int64_t>(limits[row] - start, 0, size) : size;
  }
};

template <class A>
class Window {
 public:
  using Int = SameWidthInt<A>;
  static constexpr int kLanes = kWidth<A>;

  Window(const Problem& problem, const Tiling& tiling);

  void seek_tile(int64_t tile);
  void seek_chunk(int64_t chunk);

  // The dtype in which one loop can touch the chosen operands.
  DType shared_dtype(bool input, bool second, bool output) const;
  Matrix input(int slot, DType dtype);
  Matrix output(DType dtype);
  void commit_output(DType dtype);
  Matrix stash() const { return {buffer(kStashBuffer), pitch_}; }
  Lookahead lookahead() const;  // the chunk after this one

  RowEnds<A> row_ends() const { return {limited_ ? limits() : nullptr, start_, size}; }

  // One value for each row of the tile: the tensor itself where vectors can use it, and otherwise
  // a copy in the slot's own scratch.
  A* load_rows(int slot, int plane) const;
  const int64_t* load_integers(int slot) const;
  const A* gather(int slot, const Int* positions) const;  // a negative position gives 0
  template <class T>
  T* row_target(int slot, int plane) const {
    const Strided rows = per_row(slot, plane);
    const bool in_place = rows.dtype == kDType<T> && rows.lane_stride == 1 && fills_vectors();
    return static_cast<T*>(in_place ? rows.data : slot_scratch(slot));
  }
  template <class T>
  void commit_rows(int slot, int plane, T* values) const {
    const Strided target = per_row(slot, plane);
    if (values != target.data) stage_out(target, 1, rows, values, 0);
  }
  template <class T>
  T* row_scratch() const {
    return reinterpret_cast<T*>(buffer(kRowBuffer));
  }

  // For each row, how many leading positions take part. Valid after limit_rows().
  Int* limits() const { return reinterpret_cast<Int*>(buffer(kLimitBuffer)); }
  void limit_rows();

  bool is_occupied(int64_t row) const;

  // Scratch for the op's row states: one of three areas of kRowStateBytes.
  void* row_states(int area) const {
    return scratch_ + kBuffers * kBufferBytes + area * kRowStateBytes;
  }

  const Problem& problem;
  const Tiling& tiling;
  int64_t rows;
  int64_t full_size;  // positions in the chunk
  int64_t size;       // the same, less a tail that no row of the tile reaches
  int64_t first_position, position_step;

 private:
  enum Buffer { kStashBuffer = kMask + 1, kRowBuffer, kLimitBuffer, kBuffers };
  // The extra half is for padding; the odd size spreads the buffers over the cache's sets.
  static constexpr size_t kBufferBytes = kMaxTileBytes * 3 / 2 + 9 * kCacheLine;
  static_assert(kBuffers * kBufferBytes + 3 * kRowStateBytes <= kScratchBytes);

  A* buffer(int which) const { return reinterpret_cast<A*>(scratch_ + which * kBufferBytes); }
  int64_t lines() const { return tiling.along ? rows : size; }
  int64_t lanes() const { return tiling.along ? size : rows; }
  int64_t* slot_scratch(int slot) const {
    return row_scratch<int64_t>() + (slot + 1) * kMaxTileRows;
  }
  int64_t row_offset(int slot, int64_t row) const {
    return tile_offset_[slot] + row * problem.stride(slot, tiling.row_axis);
  }
  bool fills_vectors() const { return tiling.along ? rows % kLanes == 0 : rows >= kLanes; }
  Strided per_row(int slot, int plane) const;
  Strided locate(int slot) const;
  bool is_addressable(int slot) const;
  void trim_to_limits();
  template <class From, class To>
  void copy_kept(const From* source, int64_t source_pitch, To* target, int64_t target_pitch,
                 A fill);
  void fill_past_limits();

  char* const scratch_;
  int64_t tile_offset_[kSlots], chunk_offset_[kElementSlots];
  int64_t start_, pitch_;
  uint32_t staged_;  // slots whose buffer holds this chunk
  bool limited_, restricted_;
};

}  // namespace mxops
