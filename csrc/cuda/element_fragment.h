// A thread's share of a chunk in the general kernel: a few elements of any dtype and stride, moved
// one at a time and held in the type that the op computes in. tile.h lists a Fragment's members.
#pragma once

#include "cuda/packet.h"
#include "cuda/row_tile.h"

namespace mxops {

template <class AnOp>
class ElementFragment {
  using Operands = OperandsOf<AnOp>;
  using A = typename AnOp::Scalar;
  static constexpr int kInputs = Operands::kElementInputs;

 public:
  using AGeometry = Geometry<Operands, /*kIsLean=*/false>;
  using Input = A;
  using Output = A;
  static constexpr bool kIsTyped = false;
  static constexpr int kPacketSize = 4, kPackets = 2, kEdges = 0, kStagingBytes = 0;
  static constexpr KernelShape kShape{Walk::kElements, kPacketSize, kPackets, kEdges};

  static AGeometry describe(const Problem& problem, const LaunchPlan& plan) {
    return {problem, plan};
  }

  MX_DEVICE ElementFragment(const AGeometry& geometry, const Seat<int64_t>& seat, char*)
      : geometry_(geometry), seat_(seat) {}

  MX_DEVICE void enter_segment(int64_t segment) {
    MX_UNROLL for (int slot = kMaskSlot; slot < Operands::kFirstRowSlot; ++slot) {
      if (slot != kPositionSlot) line_[slot] = geometry_.line_address(slot, seat_.row, segment);
    }
  }

  MX_DEVICE void load(int64_t piece) {
    first_ = (piece * geometry_.packets * kPacketSize << geometry_.team.lane_shift) + seat_.lane;
    kept_ = before(seat_.limit);
    if (geometry_.has(kMaskSlot)) {
      uint64_t flags[kCount];
      request<uint8_t>(kMaskSlot, address_of(kMaskSlot, first_), flags);
      MX_UNROLL for (int i = 0; i < kCount; ++i) kept_ &= ~(uint32_t(flags[i] == 0) << i);
    }

    uint64_t bits[kInputs][kCount] = {};
    MX_UNROLL for (int k = 0; k < kInputs; ++k) {
      const int slot = kFirstInputSlot + k;
      if (!geometry_.has(slot)) continue;
      const char* const first = address_of(slot, first_);
      visit_width(geometry_.operand[slot].dtype,
                  [&]<class Bits>(Bits) MX_LAMBDA { request<Bits>(slot, first, bits[k]); });
    }
    MX_UNROLL for (int k = 0; k < kInputs; ++k) {
      const auto& operand = geometry_.operand[kFirstInputSlot + k];
      const A fill = fill_value<A>(Fill(operand.fill));
      const uint32_t kept = geometry_.has(kFirstInputSlot + k) ? kept_ : 0;
      A values[kCount];
      with_decoder<A>(operand.dtype, [&](auto decode) MX_LAMBDA {
        MX_UNROLL for (int i = 0; i < kCount; ++i) values[i] = decode(bits[k][i]);
      });
      MX_UNROLL for (int i = 0; i < kCount; ++i) {
        packets_[k][i / kPacketSize].word[i % kPacketSize] =
            Held::word_of(kept >> i & 1 ? values[i] : fill);
      }
    }
  }

  // The loops stay rolled, since an op's work on a double is long.
  template <Effort, class F>
  MX_DEVICE void each_piece(F f) const {
    MX_KEEP_ROLLED for (int p = 0; p < geometry_.packets; ++p) f(piece_at(p), p);
  }

  template <bool /*kIsResident*/, class... Outputs, class F>
  MX_DEVICE void map_pieces(F f, bool /*f_makes_fills*/) const {
    const uint32_t inside = before(seat_.exists ? geometry_.size : 0);
    each_piece<kLight>([&](const auto& piece, int p) MX_LAMBDA {
      A results[sizeof...(Outputs)][kPacketSize];
      f(piece, p, results);
      int k = 0;
      (store(Outputs{}, p, inside >> p * kPacketSize, results[k++]), ...);
    });
  }

  MX_DEVICE int64_t position(int turn, int i) const {
    return first_ + ((turn * kPacketSize + i) << geometry_.team.lane_shift);
  }

  MX_DEVICE bool holds(int64_t position) const {
    const uint64_t distance = position - first_;
    return (distance & (geometry_.team.lanes - 1)) == 0 &&
           distance >> geometry_.team.lane_shift < uint64_t(geometry_.packets * kPacketSize);
  }

  MX_DEVICE int count_kept() const { return count_ones(kept_); }

 private:
  static constexpr int kCount = kPackets * kPacketSize;
  using Held = Packet<A, kPacketSize>;

  MX_DEVICE auto piece_at(int p) const {
    Piece<Held, kInputs> piece;
    MX_UNROLL for (int k = 0; k < kInputs; ++k) {
      piece(k) = packets_[k][0];
      MX_UNROLL for (int q = 1; q < kPackets; ++q) piece(k).replace_if(q == p, packets_[k][q]);
    }
    return piece;
  }

  // The bit set of this thread's elements at positions below `end`.
  MX_DEVICE uint32_t before(int64_t end) const {
    const int64_t count = (end - first_ + geometry_.team.lanes - 1) >> geometry_.team.lane_shift;
    const int most = geometry_.packets * kPacketSize;
    return (1u << (count < 0 ? 0 : count < most ? count : most)) - 1;
  }

  MX_DEVICE char* address_of(int slot, int64_t position) const {
    return line_[slot] + position * geometry_.operand[slot].stride;
  }

  MX_DEVICE int64_t step_of(int slot) const {
    return geometry_.operand[slot].stride * geometry_.team.lanes;
  }

  template <class Bits>
  MX_DEVICE void request(int slot, const char* first, uint64_t (&bits)[kCount]) const {
    const int64_t step = step_of(slot);
    MX_UNROLL for (int i = 0; i < kCount; ++i) {
      bits[i] = kept_ >> i & 1 ? load_global<Bits>(first + i * step) : 0;
    }
  }

  template <class Operand>
  MX_DEVICE void store(Operand, int p, uint32_t inside, A (&values)[kPacketSize]) const {
    if (!geometry_.has(Operand::kSlot)) return;
    const auto& operand = geometry_.operand[Operand::kSlot];
    const uint32_t kept = kept_ >> p * kPacketSize;
    MX_UNROLL for (int i = 0; i < kPacketSize; ++i) {
      values[i] = kept >> i & 1 ? values[i] : fill_value<A>(Operand::kFill);
    }
    uint64_t bits[kPacketSize];
    with_encoder<A>(operand.dtype, [&](auto encode) MX_LAMBDA {
      MX_UNROLL for (int i = 0; i < kPacketSize; ++i) bits[i] = encode(values[i]);
    });
    char* const first = address_of(Operand::kSlot, position(p, 0));
    const int64_t step = step_of(Operand::kSlot);
    visit_width(operand.dtype, [&]<class Bits>(Bits) MX_LAMBDA {
      MX_UNROLL for (int i = 0; i < kPacketSize; ++i) {
        if (inside >> i & 1) *reinterpret_cast<Bits*>(first + i * step) = bits[i];
      }
    });
  }

  const AGeometry& geometry_;
  const Seat<int64_t>& seat_;
  char* line_[Operands::kFirstRowSlot];  // by slot
  int64_t first_;
  uint32_t kept_;
  Held packets_[kInputs][kPackets];
};

}  // namespace mxops
