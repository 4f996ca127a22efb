// Finds a thread's packets in contiguous rows, and moves them. The lanes of a row take neighbouring
// packets, so each of a warp's accesses covers one stretch of memory.
#pragma once

#include "cuda/packet.h"
#include "cuda/row_tile.h"

namespace mxops {

template <class Operands, class AFormat, Walk walk, int packets>
class RowMover {
  using AGeometry = Geometry<Operands, /*kIsLean=*/true>;
  using Input = typename AFormat::Input;
  using Output = typename AFormat::Output;
  static constexpr int kSize = kPacketSizeOf<AFormat>;
  static constexpr int kAnchor =
      Operands::kElementOutputs ? Operands::kFirstOutputSlot : kFirstInputSlot;
  using Anchor = std::conditional_t<Operands::kElementOutputs != 0, Output, Input>;
  using Whole = Packet<Input, kSize>;

 public:
  static constexpr int kStagingBytes = 0;

  MX_DEVICE RowMover(const AGeometry& geometry, const Seat<int>& seat, char*)
      : geometry_(geometry), seat_(seat) {}

  MX_DEVICE void enter_segment(int segment) {
    segment_ = segment;
    MX_UNROLL for (int slot = kFirstInputSlot; slot < Operands::kFirstRowSlot; ++slot) {
      line_[slot] = find_line(slot);
    }
    // A segment is a head, a body of whole packets and a tail. It is at least a packet long.
    const int head =
        -(uint32_t(reinterpret_cast<uintptr_t>(line_[kAnchor])) / sizeof(Anchor)) % kSize;
    const int body = unsigned(geometry_.size - head) / kSize;
    start_ = head + seat_.lane * kSize;
    total_ = seat_.exists ? (body - seat_.lane + (1 << lane_shift()) - 1) >> lane_shift() : 0;
    head_ = head;
    skipped_ = body * kSize;
    edge_ = nth_edge(seat_.lane);
  }

  // The edges come with a segment's first piece. Pieces must be taken in order, and a short row
  // has only one.
  MX_DEVICE void seek(int piece) {
    const int passed = piece * geometry_.packets;
    first_ = start_ + (passed << step_shift());
    count_ = total_ - passed < geometry_.packets ? total_ - passed : geometry_.packets;
    if (piece != 0) edge_ = geometry_.size;
  }

  // This thread has count() packets. They start at position first(),
  // 2^step_shift() apart. An edge's position is beyond the segment if there is no such edge.
  MX_DEVICE int first() const { return first_; }
  MX_DEVICE int count() const { return count_; }
  MX_DEVICE int step_shift() const { return lane_shift() + std::countr_zero(unsigned{kSize}); }
  MX_DEVICE int edge(int e) const {
    return e == 0 ? edge_ : nth_edge(seat_.lane + (e << lane_shift()));
  }

  // Where the segment starts, for an element operand and for any other.
  MX_DEVICE char* line(int slot) const { return line_[slot]; }
  MX_DEVICE char* find_line(int slot) const {
    return geometry_.line_address(slot, seat_.row, segment_);
  }

  MX_DEVICE void request(int slot, int count, Whole (&held)[packets]) const {
    const char* address = first_address<Input>(slot);
    if (!is_aligned(slot)) {
      count = can_shift(slot) ? count : 0;
      address -= misalignment(address);
    }
    MX_UNROLL for (int p = 0; p < packets; ++p) {
      held[p].load_if(p, count, address + offset_of<Input>(p));
    }
  }

  // Completes `request`. Returns false if that could not fetch this input.
  MX_DEVICE bool receive(int slot, int count, Whole (&held)[packets]) const {
    if (is_aligned(slot)) return true;
    if (!can_shift(slot)) return false;
    const char* const address = first_address<Input>(slot);
    const int bytes = misalignment(address);
    // The next lane has just asked for these, so they cost no more memory traffic.
    const char* const following = address - bytes + sizeof(Whole);
    MX_UNROLL for (int p = 0; p < packets; ++p) {
      if (p >= count || bytes == 0) break;
      held[p].shift(bytes, load_global<Bytes16>(following + offset_of<Input>(p)));
    }
    return true;
  }

  MX_DEVICE void store(int slot, int p, const Packet<Output, kSize>& packet) const {
    packet.store(first_address<Output>(slot) + offset_of<Output>(p));
  }

 private:
  MX_DEVICE int nth_edge(int number) const { return number < head_ ? number : number + skipped_; }

  MX_DEVICE int lane_shift() const {
    return walk == Walk::kLongRows ? std::countr_zero(unsigned{kWarp}) : geometry_.team.lane_shift;
  }

  template <class T>
  MX_DEVICE char* first_address(int slot) const {
    return line_[slot] + size_t(unsigned(first_)) * sizeof(T);
  }

  template <class T>
  MX_DEVICE unsigned offset_of(int p) const {
    return p * unsigned(sizeof(T)) << step_shift();
  }

  static MX_DEVICE int misalignment(const char* address) {
    return reinterpret_cast<uintptr_t>(address) % kPacketBytes;
  }

  MX_DEVICE bool is_aligned(int slot) const {
    return slot == kAnchor || geometry_.operand[slot].access == Access::kAligned;
  }

  // Aligned reads take in a little on each side, which must still be within the tensor.
  MX_DEVICE bool can_shift(int slot) const {
    const char* const address = first_address<Input>(slot);
    const Extent extent = geometry_.extent[slot - kFirstInputSlot];
    return geometry_.operand[slot].access == Access::kShifted &&
           address - misalignment(address) >= extent.begin &&
           address + offset_of<Input>(count_ > 0 ? count_ - 1 : 0) + sizeof(Whole) + kPacketBytes <=
               extent.end;
  }

  const AGeometry& geometry_;
  const Seat<int>& seat_;
  char* line_[Operands::kFirstRowSlot];  // by slot
  int start_, total_;                    // first_ and count_, for the whole segment
  int segment_, first_, count_, edge_;
  int head_, skipped_;  // the lengths of the head and the body
};

}  // namespace mxops
