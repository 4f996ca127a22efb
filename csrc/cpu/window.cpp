#include "cpu/window.h"

namespace mxops {
namespace {

// Splits `index` into a block along `cut` and positions along the other axes of [begin, end), in
// memory order, and adds those positions to each slot's offset. Returns the block.
template <int slots>
int64_t unravel(const Problem& problem, int begin, int end, int cut, int64_t blocks, int64_t index,
                int64_t (&offset)[slots]) {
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

}  // namespace

template <class A>
Window<A>::Window(const Problem& problem, const Tiling& tiling)
    : problem(problem), tiling(tiling), scratch_(thread_scratch()) {}

template <class A>
void Window<A>::seek_tile(int64_t tile) {
  std::fill_n(tile_offset_, kSlots, 0);
  const int64_t first =
      tiling.tile_rows * unravel(problem, problem.reduced, problem.axes, tiling.row_axis,
                                 tiling.row_blocks, tile, tile_offset_);
  for (int slot = 0; slot < kSlots; ++slot) tile_offset_[slot] = row_offset(slot, first);
  rows = std::min(tiling.tile_rows, problem.size[tiling.row_axis] - first);
  limited_ = false;
  if (problem.has(kLength)) {
    const int64_t* const lengths = load_integers(kLength);
    limit_rows();
    for (int64_t row = 0; row < rows; ++row) {
      limits()[row] = std::clamp<int64_t>(lengths[row], 0, problem.row_size);
    }
  }
}

template <class A>
void Window<A>::limit_rows() {
  if (!limited_) std::fill_n(limits(), rows + kLanes, problem.row_size);
  limited_ = true;
}

template <class A>
void Window<A>::seek_chunk(int64_t chunk) {
  const int axis = tiling.axis;
  std::copy_n(tile_offset_, kElementSlots, chunk_offset_);
  const int64_t piece =
      unravel(problem, 0, problem.reduced, axis, tiling.pieces, chunk, chunk_offset_);
  start_ = piece * tiling.chunk_size;
  for (int slot = 0; slot < kElementSlots; ++slot)
    chunk_offset_[slot] += start_ * problem.stride(slot, axis);
  size = full_size = piece + 1 == tiling.pieces ? problem.size[axis] - start_ : tiling.chunk_size;
  first_position = chunk_offset_[kPosition];
  position_step = problem.stride(kPosition, axis);
  staged_ = 0;
  restricted_ = problem.has(kMask);
  if (limited_) trim_to_limits();
  // An odd number of cache lines spreads a column over all the cache's sets.
  constexpr int64_t per_line = kCacheLine / sizeof(A);
  pitch_ = lanes() <= per_line ? ceil_div<int64_t>(lanes(), kLanes) * kLanes
                               : (ceil_div(lanes(), per_line) | 1) * per_line;
}

template <class A>
void Window<A>::trim_to_limits() {
  Int least = limits()[0], most = least;
  for (int64_t row = 1; row < rows; ++row) {
    least = std::min(least, limits()[row]);
    most = std::max(most, limits()[row]);
  }
  if (!tiling.along) {
    restricted_ |= least < start_ + size;
  } else {
    size = most <= start_ ? 0 : std::clamp<int64_t>(most - start_, kLanes, size);
  }
}

template <class A>
Lookahead Window<A>::lookahead() const {
  const Strided input = locate(kInput);
  const int bytes = size_of(input.dtype);
  const Strided next = tiling.chunks == 1 ? input.at(rows, 0) : input.at(0, full_size);
  return {static_cast<const char*>(next.data), input.line_stride * bytes,
          input.lane_stride * bytes};
}

template <class A>
Strided Window<A>::locate(int slot) const {
  const Operand& operand = problem.operand[slot];
  const int64_t next_row = operand.stride[tiling.row_axis],
                next_position = operand.stride[tiling.axis];
  const int64_t offset = chunk_offset_[slot];
  return {static_cast<char*>(operand.data) + offset * size_of(operand.dtype), operand.dtype,
          tiling.along ? next_row : next_position, tiling.along ? next_position : next_row};
}

template <class A>
Strided Window<A>::per_row(int slot, int plane) const {
  const Operand& operand = problem.operand[slot];
  const Strided all{operand.data, operand.dtype, 1, operand.stride[tiling.row_axis]};
  return all.at(tile_offset_[slot] + plane * operand.plane, 0);
}

template <class A>
A* Window<A>::load_rows(int slot, int plane) const {
  const Strided source = per_row(slot, plane);
  A* const values = row_target<A>(slot, plane);
  if (values != source.data) stage_in(source, 1, rows, values, 0);
  return values;
}

template <class A>
const int64_t* Window<A>::load_integers(int slot) const {
  stage_in(per_row(slot, 0), 1, rows, slot_scratch(slot), 0);
  return slot_scratch(slot);
}

template <class A>
const A* Window<A>::gather(int slot, const Int* positions) const {
  const Strided first = per_row(slot, 0);
  const int64_t step = problem.stride(slot, tiling.axis), count = rows;
  void* const stored = slot_scratch(kPosition);
  visit(AllTypes{}, first.dtype, [&]<class T>(T) {
    const T* const source = static_cast<const T*>(first.data);
    for (int64_t row = 0; row < count; ++row) {
      static_cast<T*>(stored)[row] =
          positions[row] < 0 ? T{} : source[row * first.lane_stride + positions[row] * step];
    }
  });
  A* const values = reinterpret_cast<A*>(slot_scratch(slot));
  stage_in({stored, first.dtype, 0, 1}, 1, count, values, 0);
  return values;
}

template <class A>
bool Window<A>::is_addressable(int slot) const {
  const DType dtype = problem.operand[slot].dtype;
  return problem.stride(slot, tiling.along ? tiling.axis : tiling.row_axis) == 1 &&
         lanes() >= kLanes && (slot == kMask || visit(FusedTypes<A>{}, dtype, [](auto) {}));
}

template <class A>
DType Window<A>::shared_dtype(bool input, bool second, bool output) const {
  const uint32_t slots = input << kInput | second << kSecond | output << kOutput;
  if (restricted_ || !slots) return kDType<A>;
  const DType dtype = problem.operand[__builtin_ctz(slots)].dtype;
  for (int slot = kInput; slot <= kOutput; ++slot) {
    if (slots >> slot & 1 && (problem.operand[slot].dtype != dtype || !is_addressable(slot))) {
      return kDType<A>;
    }
  }
  return dtype;
}

template <class A>
template <class From, class To>
void Window<A>::copy_kept(const From* source, int64_t source_pitch, To* target,
                          int64_t target_pitch, A fill) {
  using I = Vec<Int>;
  const int64_t line_count = lines(), last = std::max<int64_t>(lanes() - kLanes, 0), start = start_;

  const auto copy = [&](auto is_unmasked, auto is_within) MX_LAMBDA {
    for (int64_t line = 0; line < line_count; ++line) {
      const auto step = [&](int64_t at) MX_LAMBDA {
        const Vec<A> value = load<A>(source + line * source_pitch + at);
        const auto keep = is_unmasked(line, at) & is_within(line, at);
        store(target + line * target_pitch + at, keep ? value : splat<Vec<A>>(fill));
      };
      for (int64_t at = 0; at < last; at += kLanes) step(at);
      step(last);
    }
  };
  const auto always = [](int64_t, int64_t) MX_LAMBDA { return ~I{}; };
  const auto within_limit = [=, limit = limits()](int64_t line, int64_t at)
                                MX_LAMBDA { return Int(start + line) < load<Int>(limit + at); };
  const auto copy_masked = [&](const auto* mask, int64_t mask_pitch) MX_LAMBDA {
    const auto unmasked = [=](int64_t line, int64_t at)
                              MX_LAMBDA { return load<Int>(mask + line * mask_pitch + at) > 0; };
    limited_ && !tiling.along ? copy(unmasked, within_limit) : copy(unmasked, always);
  };

  if (!problem.has(kMask)) return copy(always, within_limit);
  const Strided mask = locate(kMask);
  if (is_addressable(kMask))
    return copy_masked(static_cast<const uint8_t*>(mask.data), mask.line_stride);
  Int* const staged = reinterpret_cast<Int*>(buffer(kMask));
  if (!(staged_ >> kMask & 1)) stage_in(mask, lines(), lanes(), staged, pitch_);
  staged_ |= 1 << kMask;
  copy_masked(staged, pitch_);
}

template <class A>
Matrix Window<A>::input(int slot, DType dtype) {
  A* const staged = buffer(slot);
  if (size == 0 || (staged_ >> slot & 1 && dtype == kDType<A>)) return {staged, pitch_};
  const Strided source = locate(slot);
  const bool addressable = is_addressable(slot);
  if (addressable && !restricted_ && source.dtype == dtype)
    return {source.data, source.line_stride};

  staged_ |= 1 << slot;
  if (!addressable || !restricted_) stage_in(source, lines(), lanes(), staged, pitch_);
  if constexpr (std::is_floating_point_v<A>) {
    if (restricted_) {
      const Strided from = addressable ? source : Strided{staged, kDType<A>, pitch_, 1};
      visit(FusedTypes<A>{}, from.dtype, [&]<class T>(T) {
        copy_kept(static_cast<const T*>(from.data), from.line_stride, staged, pitch_,
                  problem.operand[slot].fill);
      });
    }
  }
  return {staged, pitch_};
}

template <class A>
Matrix Window<A>::output(DType dtype) {
  const Strided target = locate(kOutput);
  const bool direct = !restricted_ && target.dtype == dtype && is_addressable(kOutput);
  return direct ? Matrix{target.data, target.line_stride} : Matrix{buffer(kOutput), pitch_};
}

template <class A>
void Window<A>::commit_output(DType dtype) {
  A* const staged = buffer(kOutput);
  if (size > 0 && output(dtype).data == staged) {
    const Strided target = locate(kOutput);
    const bool addressable = is_addressable(kOutput);
    if constexpr (std::is_floating_point_v<A>) {
      if (restricted_) {
        const Strided to = addressable ? target : Strided{staged, kDType<A>, pitch_, 1};
        visit(FusedTypes<A>{}, to.dtype, [&]<class T>(T) {
          copy_kept(staged, pitch_, static_cast<T*>(to.data), to.line_stride,
                    problem.operand[kOutput].fill);
        });
      }
    }
    if (!addressable || !restricted_) stage_out(target, lines(), lanes(), staged, pitch_);
  }
  if (limited_ && tiling.along) fill_past_limits();
}

template <class A>
void Window<A>::fill_past_limits() {
  const Strided output = locate(kOutput);
  const int64_t size = full_size, stride = output.lane_stride;
  visit(AllTypes{}, output.dtype, [&]<class T>(T) {
    const T fill = cast_to<T>(problem.operand[kOutput].fill);
    for (int64_t row = 0; row < rows; ++row) {
      T* const line = static_cast<T*>(output.data) + row * output.line_stride;
      for (int64_t i = row_ends()(row); i < size; ++i) line[i * stride] = fill;
    }
  });
}

template <class A>
bool Window<A>::is_occupied(int64_t row) const {
  const int64_t limit = limited_ ? limits()[row] : problem.row_size;
  if (!problem.has(kMask)) return limit > 0;
  const auto* mask =
      static_cast<const uint8_t*>(problem.operand[kMask].data) + row_offset(kMask, row);
  const int64_t stride = problem.stride(kMask, tiling.axis), end = std::min(limit, start_ + size);
  uint8_t any = 0;
  for (int64_t position = start_; position < end; ++position) any |= mask[position * stride];
  return any;
}

template class Window<float>;
template class Window<double>;
template class Window<int32_t>;
template class Window<int64_t>;

}  // namespace mxops
