#include "cpu/staging.h"

#include <algorithm>

#include "cpu/simd.h"

namespace mxops {
namespace {

// Each routine serves both directions: kIn copies from the tensor to the buffer.
template <bool kIn, class T, class A>
MX_INLINE void copy_one(T& stored, A& staged) {
  if constexpr (kIn) {
    staged = cast_to<A>(stored);
  } else {
    stored = cast_to<T>(staged);
  }
}

template <bool kIn, class T, class A>
MX_INLINE void copy_16bit_vector(T* stored, A* staged) {
  using Staged = typename VectorOf<A, kWidth<float>>::type;
  if constexpr (kIn) {
    const Staged v = __builtin_convertvector(load<float>(stored), Staged);
    std::memcpy(staged, &v, sizeof v);
  } else {
    Staged v;
    std::memcpy(&v, staged, sizeof v);
    store(stored, __builtin_convertvector(v, FloatVec));
  }
}

template <bool kIn, class T, class A>
void copy_run(T* __restrict stored, A* __restrict staged, int64_t count) {
  constexpr int width = kWidth<float>;
  if constexpr (kIs16BitFloat<T>) {
    if (count >= width) {
      for (int64_t i = 0; i + width < count; i += width)
        copy_16bit_vector<kIn>(stored + i, staged + i);
      return copy_16bit_vector<kIn>(stored + count - width, staged + count - width);
    }
  }
  for (int64_t i = 0; i < count; ++i) copy_one<kIn>(stored[i], staged[i]);
}

template <bool kIn, class T, class A>
void copy_spaced(T* __restrict stored, int64_t stride, A* __restrict staged, int64_t count) {
  int64_t i = 0;
  if constexpr (kIs16BitFloat<T>) {
    constexpr int batch = 64;
    for (T packed[batch]; i + kWidth<float> <= count; i += batch) {
      const int size = std::min<int64_t>(batch, count - i);
      if (!kIn) copy_run<false>(packed, staged + i, size);
      for (int j = 0; j < size; ++j) {
        T& element = stored[(i + j) * stride];
        (kIn ? packed[j] : element) = kIn ? element : packed[j];
      }
      if (kIn) copy_run<true>(packed, staged + i, size);
    }
  }
  for (; i < count; ++i) copy_one<kIn>(stored[i * stride], staged[i]);
}

template <bool kIn, class A>
void copy_lines(const Strided& tensor, int64_t lines, int64_t lanes, A* buffer, int64_t pitch) {
  visit(StoredTypes<A>{}, tensor.dtype, [&]<class T>(T) {
    T* stored = static_cast<T*>(tensor.data);
    for (int64_t line = 0; line < lines; ++line, stored += tensor.line_stride, buffer += pitch) {
      if (tensor.lane_stride == 1) {
        copy_run<kIn>(stored, buffer, lanes);
      } else if (kIn && tensor.lane_stride == 0) {
        const Vec<A> value = splat<Vec<A>>(cast_to<A>(*stored));
        for (int64_t i = 0; i < lanes; i += kWidth<A>) store(buffer + i, value);
      } else {
        copy_spaced<kIn>(stored, tensor.lane_stride, buffer, lanes);
      }
    }
  });
}

// A constant stride lets the compiler vectorise with a few permutes.
template <bool kIn, int lines, class A>
void interleave(A* __restrict runs, int64_t lanes, A* __restrict buffer, int64_t pitch) {
#pragma GCC ivdep
  for (int64_t lane = 0; lane < lanes; ++lane) {
    MX_UNROLL for (int line = 0; line < lines; ++line) {
      copy_one<kIn>(runs[lane * lines + line], buffer[line * pitch + lane]);
    }
  }
}

// `runs` holds `lines` values for each lane, `spacing` apart, and has slack at its end.
template <bool kIn, class A>
void transpose_runs(A* runs, int64_t spacing, int64_t lines, int64_t lanes, A* buffer,
                    int64_t pitch) {
  if (lines == 2 && spacing == 2) return interleave<kIn, 2>(runs, lanes, buffer, pitch);
  if (lines == 3 && spacing == 3) return interleave<kIn, 3>(runs, lanes, buffer, pitch);
  if (lines == 4 && spacing == 4) return interleave<kIn, 4>(runs, lanes, buffer, pitch);
  constexpr int width = kWidth<A>;
  // Backwards, so that what a partial block spills into the next run is then overwritten.
  for (int64_t line = (lines - 1) / width * width; line >= 0; line -= width) {
    const auto move_blocks = [&](auto count) MX_LAMBDA {
      for (int64_t lane = 0; lane < lanes; lane += width) {
        A* const run = runs + lane * spacing + line;
        A* const staged = buffer + line * pitch + lane;
        Vec<A> block[width] = {};
        MX_UNROLL for (int i = 0; i < width; ++i) {
          if (kIn || i < count) block[i] = load<A>(kIn ? run + i * spacing : staged + i * pitch);
        }
        transpose(block);
        MX_UNROLL for (int i = 0; i < width; ++i) {
          if (!kIn || i < count) store(kIn ? staged + i * pitch : run + i * spacing, block[i]);
        }
      }
    };
    // A constant count lets the compiler drop the shuffles that lead nowhere.
    with_count<width>(lines - line, move_blocks);
  }
}

// For a tensor that is contiguous from one line to the next.
template <bool kIn, class A>
void copy_transposed(const Strided& tensor, int64_t lines, int64_t lanes, A* buffer, int64_t pitch,
                     bool in_one_sweep) {
  constexpr int width = kWidth<A>, capacity = 2048, max_lines = capacity / width;
  alignas(kCacheLine) A runs[capacity + width];
  for (int64_t line = 0; line < lines; line += max_lines) {
    const int64_t run = std::min<int64_t>(max_lines, lines - line);
    const int64_t spacing = in_one_sweep ? tensor.lane_stride : run;
    const int64_t step = capacity / spacing / width * width;
    for (int64_t lane = 0; lane < lanes; lane += step) {
      const int64_t count = std::min(step, lanes - lane), span = (count - 1) * spacing + run;
      const int64_t padded = (count + width - 1) / width * width * spacing + width;
      const Strided part{tensor.at(line, lane).data, tensor.dtype, tensor.lane_stride, 1};
      A* const staged = buffer + line * pitch + lane;
      // Where later lanes follow, reading a little too far stays inside the tensor.
      const bool has_slack = count % width == 0 && lane + count + width <= lanes;
      if (kIn && part.dtype == kDType<A> && has_slack && (in_one_sweep || run >= width)) {
        transpose_runs<true>(static_cast<A*>(part.data), tensor.lane_stride, run, count, staged,
                             pitch);
        continue;
      }
      if (!kIn) transpose_runs<false>(runs, spacing, run, count, staged, pitch);
      copy_lines<kIn>(part, in_one_sweep ? 1 : count, in_one_sweep ? span : run, runs, run);
      if (kIn) {
        // Stale stack in the padding lanes could be subnormal, and slow.
        std::fill(runs + span, runs + padded, A{});
        transpose_runs<true>(runs, spacing, run, count, staged, pitch);
      }
    }
  }
}

template <bool kIn, class A>
void copy(const Strided& tensor, int64_t lines, int64_t lanes, A* buffer, int64_t pitch) {
  // Short runs are converted in one sweep, with any small gaps between them when only reading.
  const int64_t gap = tensor.lane_stride - lines;
  const bool in_one_sweep = lines <= 64 && (gap == 0 || (kIn && gap > 0 && gap <= lines));
  if (tensor.line_stride == 1 && tensor.lane_stride > 1 && lines > 1 &&
      (in_one_sweep || lines >= kWidth<A>)) {
    copy_transposed<kIn>(tensor, lines, lanes, buffer, pitch, in_one_sweep);
  } else {
    copy_lines<kIn>(tensor, lines, lanes, buffer, pitch);
  }
}

}  // namespace

template <class A>
void stage_in(const Strided& source, int64_t lines, int64_t lanes, A* buffer, int64_t pitch) {
  if (lanes < kWidth<A>) {
    for (int64_t line = 0; line < lines; ++line) store(buffer + line * pitch, Vec<A>{});
  }
  copy<true>(source, lines, lanes, buffer, pitch);
}

template <class A>
void stage_out(const Strided& target, int64_t lines, int64_t lanes, A* buffer, int64_t pitch) {
  copy<false>(target, lines, lanes, buffer, pitch);
}

#define MX_STAGING(A)                                                    \
  template void stage_in(const Strided&, int64_t, int64_t, A*, int64_t); \
  template void stage_out(const Strided&, int64_t, int64_t, A*, int64_t);
MX_STAGING(float)
MX_STAGING(double)
MX_STAGING(int32_t)
MX_STAGING(int64_t)

}  // namespace mxops
