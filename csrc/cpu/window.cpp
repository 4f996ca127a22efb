#include "cpu/window.h"

#include <stdexcept>

#include "cpu/masking.h"
#include "cpu/simd.h"

namespace mxops {
namespace {

// Splits `index` into a block along `cut` and positions along the other axes of [begin, end), in
// memory order, and adds those positions to the first `slots` offsets. Returns the block.
int64_t unravel(const Problem& problem, int begin, int end, int cut, int64_t blocks, int64_t index,
                int slots, int64_t* offset) {
  int64_t block = 0;
  for (int axis = begin; axis < end && index > 0; ++axis) {
    const int64_t count = axis == cut ? blocks : problem.size[axis];
    const int64_t digit = index < count ? index : index % count;
    index = index < count ? 0 : index / count;
    if (axis == cut) {
      block = digit;
    } else {
      for (int slot = 0; slot < slots; ++slot) offset[slot] += digit * problem.stride(slot, axis);
    }
  }
  return block;
}

// Calls f(tensor, T{}) with the type T that staging has for a buffer of `dtype`. It copies narrow
// types as plain bits.
template <class F>
void with_buffer_type(Strided tensor, DType dtype, F f) {
  if (size_of(dtype) < 4) {
    dtype = tensor.dtype = size_of(dtype) == 2 ? DType::kInt16 : DType::kUInt8;
  }
  using BufferTypes = Types<float, int16_t, uint8_t, double, int32_t, int64_t>;
  visit(BufferTypes{}, dtype, [&](auto type) { f(tensor, type); });
}

}  // namespace

Window::Window(const Problem& problem, const Tiling& tiling, const Storage& storage)
    : problem(problem), tiling(tiling), storage_(storage), scratch_(thread_scratch()) {
  contiguous_ = 0;
  for (int slot = 0; slot < problem.slots(); ++slot) {
    const bool has_data = problem.has(slot) && slot != kPositionSlot;
    element_bytes_[slot] = has_data ? size_of(problem.operand[slot].dtype) : 0;
    if (!has_data || slot == kLengthSlot || slot >= storage.first_row_slot) continue;
    const bool same_type = slot == kMaskSlot || problem.operand[slot].dtype == storage.of(slot);
    contiguous_ |= (same_type && problem.stride(slot, tiling.lane_axis()) == 1) << slot;
  }
  position_step = problem.stride(kPositionSlot, tiling.axis);
}

void Window::seek_tile(int64_t tile) {
  const int slots = problem.slots();
  std::fill_n(tile_offset_, kMaxSlots, 0);
  const int64_t block = unravel(problem, problem.reduced, problem.axes, tiling.row_axis,
                                tiling.row_blocks, tile, slots, tile_offset_);
  const int64_t first = block * tiling.tile_rows;
  for (int slot = 0; slot < slots; ++slot) {
    tile_offset_[slot] += first * problem.stride(slot, tiling.row_axis);
  }
  rows = std::min(tiling.tile_rows, problem.size[tiling.row_axis] - first);
  tile_ = tile;
  find_like_tiles(first);
  blocks = (rows + tiling.width - 1) >> std::countr_zero(unsigned(tiling.width));
  last_block_ = tiling.along ? rows : std::max<int64_t>(rows - tiling.width, 0);
  limited_ = problem.has(kLengthSlot);
  if (!limited_) return;
  stage_in(per_row(kLengthSlot), 1, rows, limits(), 0);
  for (int64_t row = 0; row < rows; ++row) {
    limits()[row] = std::clamp<int64_t>(limits()[row], 0, problem.row_size);
  }
}

void Window::seek_chunk(int64_t chunk) {
  const int axis = tiling.axis, slots = storage_.first_row_slot;
  int64_t offset[kBuffers];
  std::copy_n(tile_offset_, kBuffers, offset);
  const int64_t piece =
      unravel(problem, 0, problem.reduced, axis, tiling.pieces, chunk, slots, offset);
  start = piece * tiling.chunk_size;
  for (int slot = kMaskSlot; slot < slots; ++slot) {
    if (!element_bytes_[slot]) continue;
    const Operand& operand = problem.operand[slot];
    const int64_t next_row = operand.stride[tiling.row_axis], next_position = operand.stride[axis];
    const int64_t bytes = (offset[slot] + start * next_position) * element_bytes_[slot];
    chunk_[slot] = {static_cast<char*>(operand.data) + bytes, operand.dtype,
                    tiling.along ? next_row : next_position,
                    tiling.along ? next_position : next_row};
  }
  first_position = offset[kPositionSlot] + start * position_step;
  size = full_size = piece + 1 == tiling.pieces ? problem.size[axis] - start : tiling.chunk_size;
  masked_ = problem.has(kMaskSlot);
  if (limited_) trim_to_limits();
  staged_ = 0;
  addressable_ = lanes() >= tiling.width ? contiguous_ : 0;
  // An odd number of cache lines spreads a column over all the cache's sets.
  constexpr int64_t unit = kCacheLine / sizeof(float);
  pitch_ = lanes() <= unit ? round_up<int64_t>(lanes(), kWidth<float>)
                           : (ceil_div(lanes(), unit) | 1) * unit;
  if (size_t(lines() * pitch_ * kVectorBytes) > kBufferBytes * tiling.width) {
    throw std::logic_error("torch_mxops: a tile is too large for its buffers");
  }
}

void Window::find_like_tiles(int64_t first_row) {
  const int fastest = problem.reduced;
  const bool fills_fastest = tiling.row_axis == fastest && tiling.row_blocks == 1;
  const int axis = fastest + (fills_fastest && fastest + 1 < problem.axes);
  if (axis != tiling.row_axis) {
    const int64_t size = problem.size[axis];
    like_tiles_ = {.axis = axis, .step = 1, .count = size - 1 - tile_ % size};
  } else {
    const int64_t rows_after = problem.size[axis] - first_row - rows;
    like_tiles_ = {.axis = axis, .step = rows, .count = rows_after / tiling.tile_rows};
  }
}

void Window::seek_whole_tile(int64_t tile) {
  if (tile != tile_ + 1 || like_tiles_.count == 0 || limited_) {
    seek_tile(tile);
    return seek_chunk(0);
  }
  for (int slot = 0, slots = problem.slots(); slot < slots; ++slot) {
    const int64_t step = like_tiles_.step * problem.stride(slot, like_tiles_.axis);
    tile_offset_[slot] += step;
    if (slot >= storage_.first_row_slot || !element_bytes_[slot]) continue;
    chunk_[slot].data = static_cast<char*>(chunk_[slot].data) + step * element_bytes_[slot];
  }
  tile_ = tile;
  --like_tiles_.count;
  staged_ = 0;
}

void Window::trim_to_limits() {
  int64_t least = limits()[0], most = least;
  for (int64_t row = 1; row < rows; ++row) {
    least = std::min(least, limits()[row]);
    most = std::max(most, limits()[row]);
  }
  if (tiling.along) {
    size = most <= start ? 0 : std::clamp<int64_t>(most - start, tiling.width, size);
  } else {
    masked_ |= least < start + size;
  }
}

void Window::skip_row(int64_t row) {
  if (!limited_) std::fill_n(limits(), rows, problem.row_size);
  limited_ = true;
  limits()[row] = 0;
}

Matrix Window::upcoming(int slot) const {
  if (!is_addressable(slot)) return staged(slot);
  const Strided& here = chunk_[slot];
  const int64_t elements = tiling.chunks == 1 ? rows * here.line_stride : full_size;
  return {static_cast<char*>(here.data) + elements * element_bytes_[slot], here.line_stride};
}

Strided Window::per_row(int slot, int plane) const {
  const Operand& operand = problem.operand[slot];
  const int64_t offset = tile_offset_[slot] + plane * operand.plane_stride;
  return {static_cast<char*>(operand.data) + offset * element_bytes_[slot], operand.dtype,
          operand.stride[tiling.axis], operand.stride[tiling.row_axis]};
}

bool Window::takes_part(int64_t row, int64_t position) const {
  if (position >= limit(row)) return false;
  return !problem.has(kMaskSlot) ||
         *static_cast<const uint8_t*>(per_row(kMaskSlot).at(position, row).data);
}

Matrix Window::staged_input(int slot) {
  const Matrix buffer = staged(slot);
  if (size == 0 || staged_ >> slot & 1) return buffer;
  staged_ |= 1 << slot;
  if (!is_addressable(slot)) {
    const DType dtype = slot == kMaskSlot ? DType::kUInt8 : storage_.input;
    with_buffer_type(chunk_[slot], dtype, [&]<class T>(const Strided& tensor, T) {
      stage_in(tensor, lines(), lanes(), buffer.at<T>(0, 0), pitch_);
    });
  }
  if (masked_ && slot != kMaskSlot) fill_left_out(slot, present(slot), buffer);
  return buffer;
}

void Window::finish_output(int slot, bool holds_fills) {
  if (size > 0 && masked_ && !holds_fills) fill_left_out(slot, output(slot), output(slot));
  if (size > 0 && !is_addressable(slot)) {
    with_buffer_type(chunk_[slot], storage_.output, [&]<class T>(const Strided& tensor, T) {
      stage_out(tensor, lines(), lanes(), staged(slot).at<T>(0, 0), pitch_);
    });
  }
  if (limited_ && tiling.along) fill_past_limits(slot);
}

void Window::fill_left_out(int slot, Matrix source, Matrix target) {
  Selection selection{.lines = lines(), .lanes = std::max<int64_t>(lanes(), tiling.width)};
  if (problem.has(kMaskSlot)) selection.mask = mask();
  if (limited_ && !tiling.along) {
    int16_t* const reach = static_cast<int16_t*>(slot_scratch(kMaskSlot));
    const RowEnds ends = row_ends();
    for (int64_t row = 0, count = rows; row < count; ++row) reach[row] = ends(row);
    selection.reach = reach;
  }
  copy_selected(selection, source, target, storage_.of(slot), problem.operand[slot].fill);
}

void Window::fill_past_limits(int slot) const {
  const Strided& output = chunk_[slot];
  const RowEnds ends = row_ends();
  visit(AllTypes{}, output.dtype, [&, size = full_size]<class T>(T) {
    using Bits = UnsignedOf<sizeof(T)>;
    const Bits fill = bits_as<Bits>(fill_value<T>(problem.operand[slot].fill));
    const int64_t stride = output.lane_stride;
    for (int64_t row = 0; row < rows; ++row) {
      Bits* const line = static_cast<Bits*>(output.data) + row * output.line_stride;
      if (stride == 1) {
        std::fill(line + ends(row), line + size, fill);
      } else {
        for (int64_t i = ends(row); i < size; ++i) line[i * stride] = fill;
      }
    }
  });
}

}  // namespace mxops
