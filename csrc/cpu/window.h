// One thread's view of the element operands at the current tile and chunk. It hands out matrices
// whose lanes are contiguous: the tensor itself where it can, and otherwise a staged copy, with the
// positions that `length` and `mask` leave out replaced by the operand's fill.
#pragma once

#include <algorithm>
#include <optional>

#include "cpu/runtime.h"
#include "cpu/staging.h"
#include "cpu/tiling.h"

namespace mxops {

// A line is a row when vectors run along rows, and a position when they run across.
struct Matrix {
  void* data;
  int64_t pitch;  // in elements

  template <class T>
  MX_INLINE T* at(int64_t line, int64_t lane) const {
    return static_cast<T*>(data) + line * pitch + lane;
  }
};

// The types in which the hot loops see an op's element operands.
struct Storage {
  DType input, output;
  int first_output_slot, first_row_slot;

  DType of(int slot) const { return slot < first_output_slot ? input : output; }
};

// Along: how many of the chunk's positions each row reaches. The loops stop there, unstaged.
struct RowEnds {
  const int64_t* limits;  // null if every row reaches them all
  int64_t start, size;

  MX_INLINE int64_t operator()(int64_t row) const {
    return limits ? std::clamp<int64_t>(limits[row] - start, 0, size) : size;
  }
};

class Window {
 public:
  Window(const Problem& problem, const Tiling& tiling, const Storage& storage);

  void seek_tile(int64_t tile);
  void seek_chunk(int64_t chunk);
  // Both at once, for a tile of one chunk.
  void seek_whole_tile(int64_t tile);

  Matrix input(int slot) { return is_in_place(slot) ? in_place(slot) : staged_input(slot); }
  Matrix output(int slot) const { return is_addressable(slot) ? in_place(slot) : staged(slot); }
  // Call once the matrix from `output` is written.
  void commit_output(int slot, bool holds_fills = false) {
    if (!is_addressable(slot) || masked_ || limited_) finish_output(slot, holds_fills);
  }
  Matrix stash() const { return staged(kStashBuffer); }

  // What to prefetch: this chunk in the tensor itself, or the one after it. An operand that has to
  // be staged gives its buffer instead, which is harmless.
  Matrix present(int slot) const { return output(slot); }
  Matrix upcoming(int slot) const;

  // Any operand's value for each row of the tile, at the row's first position.
  Strided per_row(int slot, int plane = 0) const;

  // For each row, how many leading positions take part.
  int64_t limit(int64_t row) const { return limited_ ? limits()[row] : problem.row_size; }
  void skip_row(int64_t row);
  bool is_masked() const { return masked_; }
  bool has_limits() const { return limited_; }
  RowEnds row_ends() const { return {limited_ ? limits() : nullptr, start, size}; }
  bool takes_part(int64_t row, int64_t position) const;
  Matrix mask() {
    return is_addressable(kMaskSlot) ? in_place(kMaskSlot) : staged_input(kMaskSlot);
  }

  // The first row of a vector of rows. Across, the last vector steps back over rows already
  // covered, so that it reads no further than the tile.
  int64_t first_row_of(int64_t block) const { return std::min(block * tiling.width, last_block_); }

  // Scratch: three areas for the op's row states, one for what a pass keeps for each row, and one
  // value a row for each slot.
  void* row_states(int area) const { return scratch_ + kStatesAt + area * kRowStateBytes; }
  void* pass_scratch() const { return scratch_ + kPassAt; }
  void* slot_scratch(int slot) const { return scratch_ + kSlotsAt + slot * kSlotBytes; }

  const Problem& problem;
  const Tiling& tiling;
  int64_t rows, blocks;  // a block is one vector of rows
  int64_t start;         // of the chunk, along tiling.axis
  int64_t full_size;     // positions in the chunk
  int64_t size;          // the same, less a tail that no row of the tile reaches
  int64_t first_position, position_step;
  std::optional<int64_t> bad_index;  // one that tile.load_index found out of range

 private:
  // The slots with no element data of their own lend their places.
  static constexpr int kStashBuffer = kPositionSlot;
  static constexpr int kBuffers = kFirstInputSlot + kMaxElementInputs + kMaxElementOutputs;
  // The extra half is for padding; the odd size spreads the buffers over the cache's sets.
  static constexpr size_t kBufferBytes = kMaxTileBytes * 3 / 2 + 9 * 64;
  static constexpr size_t kSlotBytes = kMaxTileRows * sizeof(int64_t) + 3 * 64;
  static constexpr size_t kStatesAt = kBuffers * kBufferBytes;
  static constexpr size_t kSlotsAt = kStatesAt + 3 * kRowStateBytes;
  static constexpr size_t kPassAt = kSlotsAt + kMaxSlots * kSlotBytes;
  static_assert(kPassAt + kMaxTileBytes <= kScratchBytes);

  int64_t lines() const { return tiling.along ? rows : size; }
  int64_t lanes() const { return tiling.along ? size : rows; }
  int64_t* limits() const { return static_cast<int64_t*>(slot_scratch(kLengthSlot)); }
  bool is_addressable(int slot) const { return addressable_ >> slot & 1; }
  bool is_in_place(int slot) const { return is_addressable(slot) && !masked_; }
  Matrix in_place(int slot) const { return {chunk_[slot].data, chunk_[slot].line_stride}; }
  Matrix staged(int slot) const { return {scratch_ + slot * kBufferBytes, pitch_}; }

  void find_like_tiles(int64_t first_row);
  void trim_to_limits();
  Matrix staged_input(int slot);
  void finish_output(int slot, bool holds_fills);
  void fill_left_out(int slot, Matrix source, Matrix target);
  void fill_past_limits(int slot) const;

  const Storage storage_;
  char* const scratch_;
  int element_bytes_[kMaxSlots];
  int64_t tile_offset_[kMaxSlots];
  Strided chunk_[kBuffers] = {};
  int64_t last_block_, pitch_;
  int64_t tile_ = -1;
  // The tiles that follow this one and have its shape. Each is `step` further along `axis`.
  struct {
    int axis;
    int64_t step, count;
  } like_tiles_{};
  uint32_t contiguous_;   // slots whose tensors have the loops' type and contiguous lanes
  uint32_t addressable_;  // the same, if this chunk fills a vector
  uint32_t staged_;       // slots whose buffer holds this chunk
  bool limited_ = false;  // some row may stop early
  bool masked_;           // the loops cover positions that take no part
};

}  // namespace mxops
