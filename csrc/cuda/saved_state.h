// A row's state in global memory, between two launches. A thread moves it 16 bytes at a time.
#pragma once

#include "cuda/packet.h"

namespace mxops {

template <class AnOp>
class alignas(kPacketBytes) SavedState {
  using Row = typename AnOp::template Row<typename AnOp::Scalar>;
  static constexpr int kWords = sizeof(Row) / sizeof(uint32_t);
  using Words = Several<uint32_t, kWords>;
  using Padded = Packet<float, (kWords + 3) / 4 * 4>;

 public:
  MX_DEVICE void store(const Row& row) {
    const Words words = bits_as<Words>(row);
    const Padded padded = Padded::gathering([&](int i) MX_LAMBDA { return words(i % kWords); });
    MX_UNROLL for (int a = 0; a < Padded::kAccesses; ++a) bytes_[a] = padded.access(a);
  }

  MX_DEVICE Row load() const {
    Padded padded;
    MX_UNROLL for (int a = 0; a < Padded::kAccesses; ++a) padded.set_access(a, bytes_[a]);
    Words words;
    MX_UNROLL for (int i = 0; i < kWords; ++i) words(i) = padded.word[i];
    return bits_as<Row>(words);
  }

 private:
  Bytes16 bytes_[Padded::kAccesses];
};

}  // namespace mxops
