// One thread's share of a chunk: where its elements are, and moving them to and from registers.
#pragma once

#include "cuda/launch_plan.h"
#include "cuda/primitives.h"

namespace mxops {

// Held as words, so that nothing has to wait for a load until the elements are unpacked.
template <class T>
struct alignas(sizeof(T) == 1 ? 8 : 16) Packet {
  uint32_t word[kPacket * sizeof(T) / 4];

  using Bits = std::conditional_t<
      sizeof(T) == 1, uint8_t,
      std::conditional_t<sizeof(T) == 2, uint16_t,
                         std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>>;

  MX_DEVICE T get(int i) const {
    const int byte = i * sizeof(T);
    if constexpr (sizeof(T) == 8) {
      return bits_as<T>(word[2 * i] | Bits(word[2 * i + 1]) << 32);
    } else {
      return bits_as<T>(Bits(word[byte / 4] >> byte % 4 * 8));
    }
  }

  // Element i must be 0 so far.
  MX_DEVICE void set(int i, T value) {
    const int byte = i * sizeof(T);
    word[byte / 4] |= uint32_t(bits_as<Bits>(value)) << byte % 4 * 8;
    if constexpr (sizeof(T) == 8) word[2 * i + 1] = bits_as<Bits>(value) >> 32;
  }
};

// Element i is at index(i) along the axis. Sets of elements are bit masks.
template <bool kAlong, int count, class Index>
struct Fragment {
  static constexpr int kPackets = count / kPacket;
  static constexpr uint32_t kWholePacket = (1 << kPacket) - 1;

  Index first;
  int step;  // between this thread's packets (along), or its elements (across)

  MX_DEVICE int offset(int i) const { return kAlong ? i / kPacket * step + i % kPacket : i * step; }

  // The elements with an index in [0, end).
  MX_DEVICE uint32_t before(int64_t end) const {
    constexpr int far = 1 << 30;
    const int reach = end - first > far ? far : end < first ? 0 : end - first;
    if constexpr (kAlong) {
      uint32_t set = 0;
      MX_UNROLL for (int p = 0; p < kPackets; ++p) {
        const int inside = reach - p * step;
        set |= (inside >= kPacket ? kWholePacket
                : inside > 0      ? (1u << inside) - 1
                                  : 0)
               << p * kPacket;
      }
      return first < 0 ? set >> -first << -first : set;
    } else {
      const int inside = ceil_div(reach, step);
      return uint32_t((uint64_t{1} << (inside < count ? inside : count)) - 1);
    }
  }

  // `base` is the offset of the row's index 0 in `operand`. Elements outside `wanted` become 0.
  template <class T, class A>
  MX_DEVICE void load_as(const Operand& operand, int64_t base, int64_t stride, uint32_t wanted,
                         A (&values)[count]) const {
    const T* const data = static_cast<const T*>(operand.data) + base + first * stride;
    if constexpr (kAlong) {
      Packet<T> packets[kPackets];
      const bool wide = is_wide(data, stride);
      MX_UNROLL for (int p = 0; p < kPackets; ++p) {
        const uint32_t part = wanted >> p * kPacket & kWholePacket;
        packets[p] = {};
        if (wide && part == kWholePacket) {
          packets[p] = *reinterpret_cast<const Packet<T>*>(data + p * step);
        } else if (part) {
          const T* element = data + p * step * stride;
          MX_UNROLL for (int i = 0; i < kPacket; ++i, element += stride) {
            if (part >> i & 1) packets[p].set(i, *element);
          }
        }
      }
      MX_UNROLL for (int i = 0; i < count; ++i) values[i] =
          cast_to<A>(packets[i / kPacket].get(i % kPacket));
    } else {
      using Bits = typename Packet<T>::Bits;
      Bits raw[count];
      const Bits* element = reinterpret_cast<const Bits*>(data);
      MX_UNROLL for (int i = 0; i < count; ++i, element += step * stride) raw[i] =
          wanted >> i & 1 ? *element : 0;
      MX_UNROLL for (int i = 0; i < count; ++i) values[i] = cast_to<A>(bits_as<T>(raw[i]));
    }
  }

  template <class T, class A>
  MX_DEVICE void store_as(const Operand& operand, int64_t base, int64_t stride, uint32_t wanted,
                          const A (&values)[count]) const {
    T* const data = static_cast<T*>(operand.data) + base + first * stride;
    if constexpr (kAlong) {
      const bool wide = is_wide(data, stride);
      MX_UNROLL for (int p = 0; p < kPackets; ++p) {
        const uint32_t part = wanted >> p * kPacket & kWholePacket;
        if (!part) continue;
        Packet<T> packet{};
        MX_UNROLL for (int i = 0; i < kPacket; ++i)
            packet.set(i, cast_to<T>(values[p * kPacket + i]));
        if (wide && part == kWholePacket) {
          *reinterpret_cast<Packet<T>*>(data + p * step) = packet;
        } else {
          T* element = data + p * step * stride;
          MX_UNROLL for (int i = 0; i < kPacket; ++i, element += stride) {
            if (part >> i & 1) *element = packet.get(i);
          }
        }
      }
    } else {
      T* element = data;
      MX_UNROLL for (int i = 0; i < count; ++i, element += step * stride) {
        if (wanted >> i & 1) *element = cast_to<T>(values[i]);
      }
    }
  }

  template <class A>
  MX_DEVICE void load(const Operand& operand, int64_t base, int64_t stride, uint32_t wanted,
                      A (&values)[count]) const {
    if (visit(FusedTypes<A>{}, operand.dtype,
              [&]<class T>(T) { load_as<T>(operand, base, stride, wanted, values); }))
      return;
    each_in_turn(values, [&](int i, A& value) {
      value = wanted >> i & 1
                  ? read_as<A>(operand.data, operand.dtype, base + (first + offset(i)) * stride)
                  : A{};
    });
  }

  template <class A>
  MX_DEVICE void store(const Operand& operand, int64_t base, int64_t stride, uint32_t wanted,
                       A (&values)[count]) const {
    if (visit(FusedTypes<A>{}, operand.dtype,
              [&]<class T>(T) { store_as<T>(operand, base, stride, wanted, values); }))
      return;
    each_in_turn(values, [&](int i, A& value) {
      if (wanted >> i & 1)
        write_as(operand.data, operand.dtype, base + (first + offset(i)) * stride, value);
    });
  }

 private:
  template <class T>
  static MX_DEVICE bool is_wide(const T* data, int64_t stride) {
    return stride == 1 && reinterpret_cast<uintptr_t>(data) % alignof(Packet<T>) == 0;
  }

  // A compact loop for rare dtypes. It rotates the array, since indexing it by a variable would
  // move it out of registers.
  template <class A, class F>
  static MX_DEVICE void each_in_turn(A (&values)[count], F f) {
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      A value = values[0];
      f(i, value);
      MX_UNROLL for (int j = 1; j < count; ++j) values[j - 1] = values[j];
      values[count - 1] = value;
    }
  }
};

}  // namespace mxops
