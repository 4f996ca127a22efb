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
};

// Input to prefetch.
struct Lookahead {
  const char* data;
  int64_t line_bytes, element_bytes;

  template <int bytes, int level>
  MX_INLINE void fetch(int64_t line, int64_t at) const {
    const char* const address = data + line * line_bytes + at * element_bytes;
    MX_UNROLL for (int i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(address + i, 0, level);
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

  // The dtype in which one loop can touch all of `slots` (a bit set).
  DType shared_dtype(uint32_t slots) const;
  Matrix input(int slot, DType dtype);
  Matrix output(DType dtype);
  void commit_output(DType dtype);
  Matrix stash() const { return {buffer(kStashBuffer), pitch}; }
  Lookahead lookahead() const;  // the chunk after this one

  // Along: how many of the chunk's positions `row` reaches. The loops stop there, unstaged.
  int64_t end_of(int64_t row) const {
    return limited_ ? std::clamp<int64_t>(limits()[row] - start_, 0, size) : size;
  }

  // Per-row values travel through row_values(), which has room for `rows` of 8 bytes.
  template <class T>
  T* row_values() const {
    return reinterpret_cast<T*>(buffer(kRowBuffer));
  }
  Strided per_row(int slot, int plane) const;
  int64_t row_offset(int slot, int64_t row) const {
    return tile_offset_[slot] + row * problem.stride(slot, tiling.row_axis);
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
  int64_t size;  // positions in the chunk, less a tail that no row of the tile reaches
  int64_t first_position, position_step;

 private:
  enum Buffer { kStashBuffer = kMask + 1, kRowBuffer, kLimitBuffer, kBuffers };
  // The extra half is for padding; the odd size spreads the buffers over the cache's sets.
  static constexpr size_t kBufferBytes = kMaxTileBytes * 3 / 2 + 9 * kCacheLine;
  static_assert(kBuffers * kBufferBytes + 3 * kRowStateBytes <= kScratchBytes);

  A* buffer(int which) const { return reinterpret_cast<A*>(scratch_ + which * kBufferBytes); }
  int64_t lines() const { return tiling.along ? rows : size; }
  int64_t lanes() const { return tiling.along ? size : rows; }
  Strided locate(int slot) const;
  bool is_addressable(int slot) const;
  void trim_to_limits();
  template <class From, class To>
  void copy_kept(const From* source, int64_t source_pitch, To* target, int64_t target_pitch,
                 A fill);
  void fill_past_limits();

  char* const scratch_;
  int64_t tile_offset_[kSlots], chunk_offset_[kElementSlots];
  int64_t start_, full_size_, pitch;
  uint32_t staged_;  // slots whose buffer holds this chunk
  bool limited_, restricted_;
};

}  // namespace mxops
