// Reads and writes of a dtype that is only known at run time. Moving bits is apart from converting
// them, so that no load waits for another, and the code is far smaller than a switch on the dtype.
#pragma once

#include "cuda/primitives.h"

namespace mxops {

MX_DEVICE int bytes_of(DType dtype) {
  constexpr uint64_t kSizes = []<class... T>(Types<T...>) {
    return ((uint64_t{sizeof(T)} << 4 * int(kDType<T>)) | ...);
  }(AllTypes{});
  return kSizes >> 4 * int(dtype) & 15;
}

// Calls f(an unsigned integer as wide as the dtype).
template <class F>
MX_DEVICE void visit_width(DType dtype, F f) {
  const int bytes = bytes_of(dtype);
  bytes == 8   ? f(uint64_t{})
  : bytes == 4 ? f(uint32_t{})
  : bytes == 2 ? f(uint16_t{})
               : f(uint8_t{});
}

// Calls f(a function from the dtype's bits to A).
template <class A, class F>
MX_DEVICE void with_decoder(DType dtype, F f) {
  if constexpr (std::is_floating_point_v<A>) {
    if (dtype == DType::kFloat) return f([](uint32_t bits) { return A(bits_as<float>(bits)); });
    if (dtype == DType::kDouble) return f([](uint64_t bits) { return A(bits_as<double>(bits)); });
    if (dtype == DType::kHalf) return f([](uint32_t bits) { return A(half_of_pair(bits, false)); });
    if (dtype == DType::kBFloat16)
      return f([](uint32_t bits) { return A(bits_as<float>(bits << 16)); });
  }
  const int spare = dtype == DType::kUInt8 ? 0 : 64 - 8 * bytes_of(dtype);
  f([spare](uint64_t bits) { return A(int64_t(bits << spare) >> spare); });
}

// Calls f(a function from A to the dtype's bits).
template <class A, class F>
MX_DEVICE void with_encoder(DType dtype, F f) {
  if constexpr (std::is_floating_point_v<A>) {
    if (dtype == DType::kFloat) return f([](A value) { return bits_as<uint32_t>(float(value)); });
    if (dtype == DType::kDouble) return f([](A value) { return bits_as<uint64_t>(double(value)); });
    if (dtype == DType::kHalf) return f([](A value) { return round_pair(Half{}, value, 0); });
    if (dtype == DType::kBFloat16)
      return f([](A value) { return round_pair(BFloat16{}, value, 0); });
  }
  f([](A value) { return uint64_t(int64_t(value)); });
}

// A thread's few row operands can cost as much as its elements, so the usual dtypes come first.
template <class A>
MX_DEVICE A read_one(const char* address, DType dtype) {
  if (dtype == kDType<A>) return load_global<A>(address);
  if (std::is_same_v<A, float> && is_16_bit_float(dtype)) {
    const uint32_t bits = load_global<uint16_t>(address);
    return dtype == DType::kHalf ? half_of_pair(bits, false) : bits_as<float>(bits << 16);
  }
  uint64_t bits;
  A value;
  visit_width(dtype, [&]<class Bits>(Bits) MX_LAMBDA { bits = load_global<Bits>(address); });
  with_decoder<A>(dtype, [&](auto decode) MX_LAMBDA { value = decode(bits); });
  return value;
}

template <class A>
MX_DEVICE void write_one(char* address, DType dtype, A value) {
  if (dtype == kDType<A>) return void(*reinterpret_cast<A*>(address) = value);
  if (std::is_same_v<A, float> && is_16_bit_float(dtype)) {
    const bool is_half = dtype == DType::kHalf;
    *reinterpret_cast<uint16_t*>(address) =
        is_half ? round_pair(Half{}, value, 0) : round_pair(BFloat16{}, value, 0);
    return;
  }
  uint64_t bits;
  with_encoder<A>(dtype, [&](auto encode) MX_LAMBDA { bits = encode(value); });
  visit_width(dtype, [&]<class Bits>(Bits) MX_LAMBDA { *reinterpret_cast<Bits*>(address) = bits; });
}

}  // namespace mxops
