// A thread's share of a chunk in a lean kernel: whole packets of one stored format, and perhaps
// some edge elements. tile.h lists a Fragment's members. Edges take the first turns.
//
// Which thread has which element depends on the anchor alone. So an incoming gradient or a mask
// gives the same bits however it is laid out; only the way of fetching it differs.
#pragma once

#include "cuda/column_mover.h"
#include "cuda/row_mover.h"

namespace mxops {

template <class AnOp, class AFormat, Walk walk, int packets>
class PacketFragment {
  using Operands = OperandsOf<AnOp>;
  static constexpr int kInputs = Operands::kElementInputs;

 public:
  using AGeometry = Geometry<Operands, /*kIsLean=*/true>;
  using Input = typename AFormat::Input;
  using Output = typename AFormat::Output;
  static constexpr bool kIsTyped = true;
  static constexpr int kPacketSize = kPacketSizeOf<AFormat>, kPackets = packets;
  // A row has up to 2 * (kPacketSize - 1) edges. Each that a lane can take spares short rows lanes.
  static constexpr int kEdges =
      walk == Walk::kShortRows ? (kPacketSize - 2) / kInputs + 1 : walk == Walk::kLongRows;
  static constexpr KernelShape kShape{walk, kPacketSize, kPackets, kEdges};
  static_assert(kPackets * kPacketSize <= KeptSet::kCapacity);

 private:
  using Mover = std::conditional_t<walk == Walk::kColumns, ColumnMover<Operands, AFormat, packets>,
                                   RowMover<Operands, AFormat, walk, packets>>;
  using Whole = Packet<Input, kPacketSize>;
  using Single = Packet<Input, 1>;
  using Edge = Packet<float, 1>;

 public:
  static constexpr int kStagingBytes = Mover::kStagingBytes + kWarp * sizeof(KeptSet);

  static AGeometry describe(const Problem& problem, const LaunchPlan& plan) {
    AGeometry geometry(problem, plan);
    const int anchor =
        ElementSlots{Operands::kFirstOutputSlot, Operands::kFirstRowSlot}.anchor(problem);
    for (int slot = kFirstInputSlot; slot < Operands::kFirstRowSlot; ++slot) {
      auto& operand = geometry.operand[slot];
      const Fill fill = problem.operand[slot].fill;
      if (slot >= Operands::kFirstOutputSlot) {
        if (!problem.has(slot)) operand = geometry.operand[anchor];  // for its alignment
        operand.fill =
            Packet<Output, 1>::word_of(fill_value<Output>(problem.has(slot) ? fill : Fill::kZero));
      } else {
        operand.fill = Single::word_of(fill_value<Input>(fill));
        operand.access = access_of(problem, slot, anchor, walk, kPacketSize);
        geometry.extent[slot - kFirstInputSlot] = extent_of(problem, slot);
      }
    }
    return geometry;
  }

  MX_DEVICE PacketFragment(const AGeometry& geometry, const Seat<int>& seat, char* staging)
      : geometry_(geometry),
        seat_(seat),
        mover_(geometry, seat, staging),
        kept_(reinterpret_cast<volatile uint64_t*>(staging + Mover::kStagingBytes) + lane_index()) {
  }

  MX_DEVICE void enter_segment(int segment) { mover_.enter_segment(segment); }

  MX_DEVICE void load(int piece) {
    mover_.seek(piece);
    held_ = mover_.count();
    flags_ = 0;
    each_edge([&](int e) MX_LAMBDA { flags_ |= (mover_.edge(e) < seat_.limit) << e; });
    if (seat_.limit < geometry_.whole_limit) {
      const int beyond_piece =
          ((piece + 1) * geometry_.packets << mover_.step_shift()) + kPacketSize;
      if (geometry_.has(kMaskSlot) || seat_.limit < beyond_piece) find_kept();
    }

    // Everything is requested before anything is used. Aligned rows have nothing to receive.
    MX_UNROLL for (int k = 0; k < kInputs; ++k) {
      mover_.request(kFirstInputSlot + k, held_, packets_[k]);
    }
    MX_UNROLL for (int k = 0; k < kInputs; ++k) {
      if (!mover_.receive(kFirstInputSlot + k, held_, packets_[k])) gather(k);
    }
    load_edges();
    if (!is_restricted()) return;
    const KeptSet set = kept();
    MX_UNROLL for (int p = 0; p < kPackets; ++p) {
      if (p >= held_) break;
      MX_UNROLL for (int k = 0; k < kInputs; ++k) {
        packets_[k][p].keep(set, p * kPacketSize, fill_of(kFirstInputSlot + k));
      }
    }
  }

  // Packets beyond held_ would be all fills, which change no reduction.
  template <Effort effort, class F>
  MX_DEVICE void each_piece(F f) {
    each_edge([&](int e) MX_LAMBDA { f(edges_[e], e); });
    if constexpr (effort == kRare) {
      MX_KEEP_ROLLED for (int p = 0; p < kPackets; ++p) {
        if (p < held_) f(piece_at(0), kEdges + p);
        MX_UNROLL for (int k = 0; k < kInputs; ++k) rotate(packets_[k]);
      }
    } else {
      MX_UNROLL for (int p = 0; p < kPackets; ++p) {
        if (p >= held_) break;
        f(piece_at(p), kEdges + p);
      }
    }
  }

  // What f makes of elements that were never loaded is replaced by the outputs' fills.
  template <bool kIsResident, class... Outputs, class F>
  MX_DEVICE void map_pieces(F f, bool f_makes_fills) const {
    each_edge([&](int e) MX_LAMBDA {
      if (mover_.edge(e) >= geometry_.size || !seat_.exists) return;
      float results[sizeof...(Outputs)][1];
      f(edges_[e], e, results);
      each_output<Outputs...>(results, [&](int slot, auto packet) MX_LAMBDA {
        using Bits = typename decltype(packet)::Bits;
        *reinterpret_cast<Bits*>(mover_.line(slot) + mover_.edge(e) * sizeof(Bits)) =
            keeps_edge(e) ? packet.bits(0) : Bits(fill_of(slot));
      });
    });
    // A second copy of the loop spares a test for each packet, where instructions are scarcest.
    // Columns are stored by the whole warp, which must take one branch.
    if constexpr (kIsResident && walk != Walk::kShortRows) {
      const bool fills = walk == Walk::kColumns
                             ? any_in_warp(is_restricted())
                             : is_restricted() && !can_spare_fills(f_makes_fills);
      fills ? map_packets<Outputs...>(f, /*fills=*/true)
            : map_packets<Outputs...>(f, /*fills=*/false);
    } else {
      map_packets<Outputs...>(f, /*fills=*/is_restricted());
    }
  }

  MX_DEVICE int position(int turn, int i) const {
    return turn < kEdges ? mover_.edge(turn) : mover_.first() + (turn - kEdges) * step() + i;
  }

  MX_DEVICE bool holds(int position) const {
    const unsigned distance = position - mover_.first();
    bool found = distance >> mover_.step_shift() < unsigned(mover_.count()) &&
                 (distance & (step() - 1)) < kPacketSize;
    each_edge([&](int e) MX_LAMBDA { found |= position == mover_.edge(e); });
    return found;
  }

  MX_DEVICE int count_kept() const {
    return count_ones(flags_ & ~kIsRestricted) +
           (is_restricted() ? kept().size() : count_before(seat_.limit));
  }

 private:
  static constexpr uint32_t kIsRestricted = 1 << kEdges;  // some of the packets may take no part

  MX_DEVICE bool is_restricted() const { return flags_ & kIsRestricted; }
  // A mask restricts every lane. They decide together, or the warp would run both loops.
  MX_DEVICE bool can_spare_fills(bool f_makes_fills) const {
    return f_makes_fills && geometry_.has(kMaskSlot) && !any_in_warp(held_ < mover_.count());
  }
  MX_DEVICE KeptSet kept() const { return bits_as<KeptSet>(uint64_t{*kept_}); }
  MX_DEVICE bool keeps_edge(int e) const { return flags_ >> e & 1; }
  MX_DEVICE int step() const { return 1 << mover_.step_shift(); }
  MX_DEVICE uint32_t fill_of(int slot) const { return geometry_.operand[slot].fill; }

  template <class F>
  MX_DEVICE void each_edge(F f) const {
    MX_UNROLL for (int e = 0; e < kEdges; ++e) {
      if (kEdges > 1 && e >= geometry_.edges) break;
      f(e);
    }
  }

  MX_DEVICE auto piece_at(int p) const {
    Piece<Whole, kInputs> piece;
    MX_UNROLL for (int k = 0; k < kInputs; ++k) piece(k) = packets_[k][p];
    return piece;
  }

  template <class... Outputs, class F>
  MX_DEVICE void map_packets(F f, bool fills) const {
    const KeptSet set = fills && is_restricted() ? kept() : KeptSet::first(KeptSet::kCapacity);
    MX_UNROLL for (int p = 0; p < kPackets; ++p) {
      if (p >= mover_.count()) break;
      float results[sizeof...(Outputs)][kPacketSize];
      f(piece_at(p), kEdges + p, results);
      each_output<Outputs...>(results, [&](int slot, auto packet) MX_LAMBDA {
        if (fills) packet.keep(set, p * kPacketSize, fill_of(slot));
        mover_.store(slot, p, packet);
      });
    }
  }

  template <class... Outputs, int count, int size, class F>
  MX_DEVICE void each_output(const float (&results)[count][size], F use) const {
    int k = 0;
    const auto put = [&]<class Operand>(Operand, const float (&values)[size]) MX_LAMBDA {
      if (Operand::kPresence == kRequired || geometry_.has(Operand::kSlot)) {
        use(Operand::kSlot, Packet<Output, size>::rounding(values));
      }
    };
    (put(Outputs{}, results[k++]), ...);
  }

  // How many elements of this thread's packets lie below `end`.
  MX_DEVICE int count_before(int end) const {
    const int distance = end > mover_.first() ? end - mover_.first() : 0;
    const int rest = distance & (step() - 1);
    const int count =
        (distance >> mover_.step_shift()) * kPacketSize + (rest < kPacketSize ? rest : kPacketSize);
    const int most = mover_.count() * kPacketSize;
    return count < most ? count : most;
  }

  // Also leaves out of held_ the last packets, if they have nothing that takes part.
  MX_DEVICE void find_kept() {
    flags_ |= kIsRestricted;
    int end = count_before(seat_.limit);
    KeptSet set = KeptSet::first(KeptSet::kCapacity);
    if (geometry_.has(kMaskSlot)) {
      const char* const flags = mover_.find_line(kMaskSlot);
      const int64_t stride = geometry_.operand[kMaskSlot].stride;
      set = read_mask<kPacketSize, kPackets, walk != Walk::kColumns>(
          flags + mover_.first() * stride, stride, step(), end, mover_.count());
      end = set.end() < end ? set.end() : end;
      each_edge([&](int e) MX_LAMBDA {
        if (keeps_edge(e)) flags_ ^= !load_global<uint8_t>(flags + mover_.edge(e) * stride) << e;
      });
    }
    if (walk == Walk::kColumns || seat_.limit < geometry_.size) set &= KeptSet::first(end);
    *kept_ = bits_as<uint64_t>(set);
    if (walk != Walk::kColumns) held_ = ceil_div<unsigned>(end, kPacketSize);
  }

  MX_DEVICE void load_edges() {
    Single raw[kInputs][kEdges ? kEdges : 1];
    each_edge([&](int e) MX_LAMBDA {
      MX_UNROLL for (int k = 0; k < kInputs; ++k) {
        const int slot = kFirstInputSlot + k;
        raw[k][e].word[0] = keeps_edge(e) ? read_element(slot, mover_.edge(e)) : fill_of(slot);
      }
    });
    each_edge([&](int e) MX_LAMBDA {
      MX_UNROLL for (int k = 0; k < kInputs; ++k) edges_[e](k) = Edge::rounding({raw[k][e][0]});
    });
  }

  MX_DEVICE uint32_t read_element(int slot, int position) const {
    // A walk along rows is only chosen where the first input is contiguous.
    const int stride = slot == kFirstInputSlot ? sizeof(Input) : geometry_.operand[slot].stride;
    const int64_t offset = AGeometry::times(position, stride);
    return load_global<typename Single::Bits>(mover_.line(slot) + offset);
  }

  // The slow way, for an input whose packets cannot be read whole.
  MX_DEVICE void gather(int k) {
    using Bits = typename Whole::Bits;
    const int slot = kFirstInputSlot + k;
    const int64_t stride = geometry_.operand[slot].stride;
    const char* address = mover_.line(slot) + mover_.first() * stride;
    if (walk != Walk::kColumns && stride == 0) {
      const uint32_t word = Single::word_of(bits_as<Input>(load_global<Bits>(address)));
      MX_UNROLL for (Whole& packet : packets_[k]) packet = Whole::repeating(word);
      return;
    }
    MX_KEEP_ROLLED for (int p = 0; p < kPackets; ++p, address += step() * stride) {
      rotate(packets_[k]);
      if (p >= held_) continue;
      const int inside =
          walk == Walk::kColumns ? geometry_.size - position(kEdges + p, 0) : kPacketSize;
      packets_[k][kPackets - 1] = Whole::gathering([&](int i) MX_LAMBDA {
        return i < inside ? load_global<Bits>(address + i * stride) : Bits(fill_of(slot));
      });
    }
  }

  const AGeometry& geometry_;
  const Seat<int>& seat_;
  Mover mover_;
  // A KeptSet, if is_restricted(). It is in shared memory to spare registers.
  volatile uint64_t* const kept_;
  int held_;        // packets that were loaded
  uint32_t flags_;  // bit e: edge e takes part. One word, since registers are short.
  Whole packets_[kInputs][kPackets];
  Piece<Edge, kInputs> edges_[kEdges ? kEdges : 1];
};

}  // namespace mxops
