// The SIMD layer. Kernels see compiler vectors, whose operators match those of a CUDA scalar;
// at::vec supplies the arithmetic that has no operator. Only this file knows the instruction set.
#pragma once

#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <utility>

#include "math/lanes.h"

// Tests set this to run the 512-bit loop shapes on a processor that lacks AVX-512.
#ifndef MX_VECTOR_BYTES
#if defined(__AVX512F__)
#define MX_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define MX_VECTOR_BYTES 32
#else
#define MX_VECTOR_BYTES 16
#endif
#endif

#if MX_VECTOR_BYTES == 64 && defined(__AVX512F__)
#define MX_AVX512 1
#elif MX_VECTOR_BYTES == 32 && defined(__AVX2__)
#define MX_AVX2 1
#elif MX_VECTOR_BYTES == 16 && defined(__aarch64__)
#define MX_NEON 1
#endif

namespace mxops {

inline constexpr int kVectorBytes = MX_VECTOR_BYTES;
#if MX_VECTOR_BYTES == 64 || MX_NEON
inline constexpr int kVectorRegisters = 32;
#else
inline constexpr int kVectorRegisters = 16;
#endif
// Without AVX2, x86 has only an array of scalars in at::vec.
#if MX_AVX512 || MX_AVX2 || MX_NEON
inline constexpr bool kAtenIsVectorised = true;
#else
inline constexpr bool kAtenIsVectorised = false;
#endif
inline constexpr int kCacheLine = 64;

template <class T, int count>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * count)));
};

template <class A>
inline constexpr int kWidth = kVectorBytes / sizeof(A);
template <class A>
using Vec = typename VectorOf<A, kWidth<A>>::type;

template <Vector V>
struct Lanes<V> {
  using Scalar = std::remove_cvref_t<decltype(V{}[0])>;
  using Int = Vec<SameWidthInt<Scalar>>;
  using Aten = at::vec::Vectorized<Scalar>;
  static constexpr bool kAten = kAtenIsVectorised && std::is_floating_point_v<Scalar>;

  static MX_INLINE Aten aten(V v) { return Aten::loadu(&v); }
  static MX_INLINE V plain(Aten a) {
    V v;
    a.store(&v);
    return v;
  }

  static MX_INLINE V fma(V a, V b, V c) {
    if constexpr (kAten) return plain(at::vec::fmadd(aten(a), aten(b), aten(c)));
    return a * b + c;
  }
  // Rounds once even where the processor has no such instruction, and is slow there.
  static MX_INLINE V strict_fma(V a, V b, V c) {
    if constexpr (kAten) return fma(a, b, c);
    for (int i = 0; i < kWidth<Scalar>; ++i) a[i] = std::fma(a[i], b[i], c[i]);
    return a;
  }
  static MX_INLINE V sqrt(V a) {
    if constexpr (kAten) return plain(aten(a).sqrt());
    for (int i = 0; i < kWidth<Scalar>; ++i) a[i] = std::sqrt(a[i]);
    return a;
  }
  static MX_INLINE V max(V a, V b) {
    if constexpr (kAten) return plain(at::vec::clamp_min(aten(b), aten(a)));
    return a > b ? a : b;
  }
  static MX_INLINE V max_or_nan(V a, V b) {
    if constexpr (kAten) return plain(at::vec::maximum(aten(a), aten(b)));
    return (a > b) | (a != a) ? a : b;
  }
};

template <class V>
MX_INLINE V load_bytes(const void* source) {
  V v;
  std::memcpy(&v, source, sizeof v);
  return v;
}

template <class V>
MX_INLINE void store_bytes(void* target, V v) {
  std::memcpy(target, &v, sizeof v);
}

template <class I>
MX_INLINE I lane_numbers() {
  return []<int... i>(std::integer_sequence<int, i...>) {
    return I{i...};
  }(std::make_integer_sequence<int, kWidth<ScalarOf<I>>>{});
}

// GCC widens a vector in two halves; x86 has one instruction for each case.
#if MX_AVX512
#define MX_WIDEN(kind, from) _mm512_cvt##kind(from)
#elif MX_AVX2
#define MX_WIDEN(kind, from) _mm256_cvt##kind(from)
#endif

template <class A, class T>
MX_INLINE Vec<A> widen(const T* source) {
#ifdef MX_WIDEN
  if constexpr (std::is_integral_v<A> && sizeof(T) < sizeof(A)) {
    constexpr int bytes = kWidth<A> * sizeof(T);
    typename VectorOf<long long, bytes <= 16 ? 2 : 4>::type packed{};
    if constexpr (bytes == sizeof packed) {
      packed = load_bytes<decltype(packed)>(source);
    } else {
      packed[0] = load_bytes<std::conditional_t<bytes == 4, uint32_t, uint64_t>>(source);
#if MX_AVX512
      asm("" : "+v"(packed));  // GCC 12 crashes when it folds this load into a masked widening
#endif
    }
    constexpr auto is = []<class From, class To>(From, To) {
      return std::is_same_v<T, From> && std::is_same_v<A, To>;
    };
    if constexpr (is(uint8_t{}, int32_t{})) return Vec<A>(MX_WIDEN(epu8_epi32, packed));
    if constexpr (is(int8_t{}, int32_t{})) return Vec<A>(MX_WIDEN(epi8_epi32, packed));
    if constexpr (is(int16_t{}, int32_t{})) return Vec<A>(MX_WIDEN(epi16_epi32, packed));
    if constexpr (is(uint16_t{}, int32_t{})) return Vec<A>(MX_WIDEN(epu16_epi32, packed));
    if constexpr (is(uint8_t{}, int64_t{})) return Vec<A>(MX_WIDEN(epu8_epi64, packed));
    if constexpr (is(int32_t{}, int64_t{})) return Vec<A>(MX_WIDEN(epi32_epi64, packed));
  }
#endif
  return __builtin_convertvector(load_bytes<typename VectorOf<T, kWidth<A>>::type>(source), Vec<A>);
}

using FloatVec = Vec<float>;
using WordVec = Vec<uint32_t>;

// Stores the low 16 bits of each lane; the high ones must be zero.
MX_INLINE void store_low_halves(void* target, WordVec words) {
#if MX_AVX2
  const __m256i v = __m256i(words);
  store_bytes(target, _mm_packus_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1)));
#elif MX_AVX512
  store_bytes(target, _mm512_cvtepi32_epi16(__m512i(words)));
#else
  store_bytes(target, __builtin_convertvector(words, VectorOf<uint16_t, kWidth<float>>::type));
#endif
}

MX_INLINE WordVec load_halves(const void* source) {
  return WordVec(widen<int32_t>(static_cast<const uint16_t*>(source)));
}

MX_INLINE FloatVec load_half(const Half* source) {
#if MX_AVX512
  return _mm512_cvtph_ps(load_bytes<__m256i>(source));
#elif MX_AVX2
  return _mm256_cvtph_ps(load_bytes<__m128i>(source));
#elif MX_NEON
  return vcvt_f32_f16(load_bytes<float16x4_t>(source));
#else
  // Scaling moves the exponent's bias, and normalises subnormals on the way.
  const WordVec bits = load_halves(source), size = (bits & 0x7fff) << 13;
  const FloatVec value = FloatVec(size) * 0x1p112f;
  return FloatVec((value >= 65536.f ? size | 0x7f800000 : WordVec(value)) | (bits >> 15 << 31));
#endif
}

MX_INLINE void store_half(Half* target, FloatVec v) {
#if MX_AVX512
  store_bytes(target, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif MX_AVX2
  store_bytes(target, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif MX_NEON
  store_bytes(target, vcvt_f16_f32(v));
#else
  const FloatVec size = magnitude(v);
  const WordVec bits = WordVec(size);
  const WordVec normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  // Adding 1/2 rounds at the spacing of float16's subnormals.
  const WordVec subnormal = WordVec(size + 0.5f) - (126u << 23);
  const WordVec special = v != v ? WordVec{} + 0x7e00 : WordVec{} + 0x7c00;
  const WordVec rounded = size < 0x1p-14f ? subnormal : size < 65536.f ? normal : special;
  store_low_halves(target, rounded | (WordVec(v) >> 31 << 15));
#endif
}

template <class A, class T>
MX_INLINE Vec<A> load(const T* source) {
  if constexpr (std::is_same_v<T, Half>) {
    return load_half(source);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return FloatVec(load_halves(source) << 16);
  } else {
    return widen<A>(source);
  }
}

// Rounds to nearest, ties to even.
template <class T, class V>
MX_INLINE void store(T* target, V v) {
  if constexpr (std::is_same_v<T, Half>) {
    store_half(target, v);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const WordVec bits = WordVec(v);
    store_low_halves(target, ((bits + 0x7fff + (bits >> 16 & 1)) | WordVec(v != v)) >> 16);
  } else {
    store_bytes(target,
                __builtin_convertvector(v, typename VectorOf<T, kWidth<ScalarOf<V>>>::type));
  }
}

template <class I>
MX_INLINE bool any_lane(I mask) {
#if MX_AVX512
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
#elif MX_AVX2
  return !_mm256_testz_si256(__m256i(mask), __m256i(mask));
#else
  const auto halves = Vec<int64_t>(mask);
  int64_t all = 0;
  for (int i = 0; i < kWidth<int64_t>; ++i) all |= halves[i];
  return all;
#endif
}

// One vector from 16-byte pieces that are `stride` bytes apart.
MX_INLINE FloatVec load_16_bytes_each(const void* source, int64_t stride) {
  const auto piece = [&](int i) MX_LAMBDA {
    return load_bytes<VectorOf<float, 4>::type>(static_cast<const char*>(source) + i * stride);
  };
#if MX_AVX512
  const auto pair = [&](int i) MX_LAMBDA { return _mm256_set_m128(piece(i + 1), piece(i)); };
  return _mm512_insertf32x8(_mm512_castps256_ps512(pair(0)), pair(2), 1);
#elif MX_AVX2
  return _mm256_set_m128(piece(1), piece(0));
#else
  VectorOf<float, 4>::type pieces[kVectorBytes / 16];
  for (int i = 0; i < kVectorBytes / 16; ++i) pieces[i] = piece(i);
  return load_bytes<FloatVec>(pieces);
#endif
}

// A run's last vector steps back to end with it, so no load or store is ever partial.
template <class A>
MX_INLINE int64_t step_back(int64_t at, int64_t end) {
  return std::max<int64_t>(std::min(at, end - kWidth<A>), 0);
}

template <int count>
using Count = std::integral_constant<int, count>;

// Calls f(Count<count>{}) for count >= 1, capped at `most`.
template <int most, class F>
MX_INLINE void with_count(int64_t count, F f) {
  if constexpr (most > 1) {
    if (count < most) return with_count<most - 1>(count, f);
  }
  f(Count<most>{});
}

}  // namespace mxops
