// A GPU's own instructions for some float32 maths. tests/cuda_on_host has a stand-in for this file.
#pragma once

#include "core/dtype.h"

namespace mxops {

#ifdef __CUDA_ARCH__

template <class V>
concept OnGpu = std::is_same_v<V, float>;

struct GpuInstructions {
  // Within 2 units in the last place. Results below the smallest normal are 0.
  static MX_INLINE float exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
  }

  // Within 1 unit in the last place. Subnormals count as 0.
  static MX_INLINE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }

  static MX_INLINE float product_rounded_up(float a, float b) { return __fmul_ru(a, b); }

  // Clamps to [0, 1], and makes NaN 0. It is free after an arithmetic instruction.
  static MX_INLINE float saturate(float x) { return __saturatef(x); }

  // Three instructions. From `?:`, the compiler makes seven.
  static MX_INLINE void count_or_add(float a, float b, int32_t& count, float& sum, float term) {
    asm("{ .reg .pred same; setp.eq.f32 same, %2, %3;"
        "  @same add.s32 %0, %0, 1; @!same add.rn.f32 %1, %1, %4; }"
        : "+r"(count), "+f"(sum)
        : "f"(a), "f"(b), "f"(term));
  }

  static MX_INLINE float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return (a > b) | (a != a) ? a : b;
#endif
  }
};

#else

template <class V>
concept OnGpu = false;

struct GpuInstructions {
  static float exp2(float x);
  static float reciprocal(float x);
  static float product_rounded_up(float a, float b);
  static float saturate(float x);
  static void count_or_add(float a, float b, int32_t& count, float& sum, float term);
  static float max_or_nan(float a, float b);
};

#endif

}  // namespace mxops
